//! Whose data a folder holds.

use bincode::{Decode, Encode};
use rowbus_model::{Fault, Result};

use crate::store::{Space, Store};

/// Saved when the first copy starts.
#[derive(Encode, Decode)]
pub struct Identity {
    pub bus: String,
    /// The source server, as its Relay names it.
    pub source: String,
}

impl Identity {
    /// Refuses the folder of another bus.
    pub fn load(store: &Store, bus: &str) -> Result<Option<Self>> {
        match store.load::<Self>(Space::Identity)? {
            Some(found) if found.bus != bus => Err(Fault::halt(format!(
                "{} holds the Snapshot of the bus `{}`, and this bus is `{bus}`: set another `dir`, or change `name` \
                 back",
                store.folder().display(),
                found.bus
            ))),
            found => Ok(found),
        }
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.save(Space::Identity, self)
    }
}
