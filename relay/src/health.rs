//! One state for `status`, out of the Relay's two links to the source. A halt lasts until a restart.

use parking_lot::Mutex;
use rowbus_model::Fault;
use rowbus_net::{Reporter, State};

#[derive(Debug, Clone, Copy)]
pub enum Link {
    /// Asks for the source's position.
    Control,
    /// Fills the queue.
    Binlog,
}

pub struct Health {
    pub reporter: Reporter,
    /// By link.
    faults: Mutex<[Option<Fault>; 2]>,
}

impl Health {
    pub fn new(reporter: Reporter) -> Self {
        Self { reporter, faults: Default::default() }
    }

    pub fn report(&self, link: Link, fault: Option<Fault>) {
        let mut faults = self.faults.lock();
        if faults.iter().flatten().any(Fault::is_halt) {
            return;
        }
        faults[link as usize] = fault;
        match faults.iter().flatten().max_by_key(|fault| fault.is_halt()) {
            Some(fault) => self.reporter.fault(fault),
            None => self.reporter.set_state(State::Streaming),
        }
    }

    pub fn halted(&self) -> Option<String> {
        self.reporter.halted()
    }
}
