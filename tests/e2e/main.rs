//! The real binary against real servers. `rowbus_lab` is the harness, and lists the variables that steer a run.

mod access;
mod bad_input;
mod cases;
mod commands;
mod crashes;
mod drift;
mod harness;
mod histories;
mod levels;
mod reconcile;
mod schema;
mod scope;
mod tiers;
mod verify;
mod versions;
