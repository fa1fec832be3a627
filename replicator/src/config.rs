//! A `[replicator.NAME]` section.

use std::num::NonZeroU8;
use std::path::PathBuf;

use rowbus_model::{Patterns, Point};
use rowbus_mysql::Endpoint;
use rowbus_net::Address;
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub target: Endpoint,
    pub password_file: Option<PathBuf>,
    pub listen: Option<Address>,
    pub relays: Option<Vec<Address>>,
    pub snapshots: Option<Vec<Address>>,
    pub tables: Option<Patterns>,
    #[serde(default)]
    pub consistency: Consistency,
    pub lanes: Option<NonZeroU8>,
    #[serde(default)]
    pub existing: Existing,
    #[serde(default)]
    pub start: Start,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Consistency {
    Serial,
    #[default]
    Transaction,
    Table,
    Row,
}

/// What to do with a table that has rows and that this replicator did not create.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Existing {
    #[default]
    Halt,
    Reconcile,
}

/// Where to begin when the target has no state.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub enum Start {
    #[default]
    Copy,
    Now,
    At(Point),
}

impl TryFrom<String> for Start {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "copy" => Ok(Self::Copy),
            "now" => Ok(Self::Now),
            _ => text.parse().map(Self::At).map_err(|error| format!("{error}; or \"copy\" or \"now\"")),
        }
    }
}

impl Config {
    /// The connections that copy tables.
    pub(crate) fn loaders(&self) -> usize {
        self.lanes.map_or(4, |lanes| lanes.get().into())
    }

    /// The connections that apply changes. Whole transactions need one.
    pub(crate) fn streaming_lanes(&self) -> usize {
        match self.consistency {
            Consistency::Serial | Consistency::Transaction => 1,
            Consistency::Table | Consistency::Row => self.loaders(),
        }
    }
}
