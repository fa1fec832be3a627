//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use rowbus_model::Patterns;
use rowbus_net::Against;

use crate::console;
use crate::failure::{Failure, arguments, hide_passwords};

/// A data bus for MySQL and MariaDB: it reads a source once, and keeps any number of targets equal to it
#[derive(Parser)]
#[command(name = "rowbus", version)]
#[command(
    after_help = "Exit status: 0 yes; 1 no (differences, a time-out, a halted part); 2 wrong usage or configuration."
)]
pub struct Cli {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "rowbus.toml")]
    pub config: PathBuf,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Copy a source to a target and keep following it, with no configuration file
    Sync {
        /// Such as mysql://USER:PASSWORD@HOST:3306
        #[arg(value_name = "SOURCE_URL")]
        source: String,
        #[arg(value_name = "TARGET_URL")]
        target: String,
        #[command(flatten)]
        tables: Tables,
        /// Exit when the target has caught up
        #[arg(long)]
        once: bool,
    },
    /// Run every part in the file, in one process
    Run,
    /// Run the Relay, which reads the source
    Relay,
    /// Run the Snapshot, which keeps the log and the latest rows
    Snapshot,
    /// Run one replicator, which writes to a target
    Replicator { name: String },
    /// Show the state, position and lag of every part in the file
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Return once a replicator's target holds all that the source has committed by now
    Wait {
        name: String,
        /// Give up after this long
        #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Return once the Snapshot's latest rows are as new as the source is now
    Compact {
        /// Give up after this long, such as 10m
        #[arg(long, value_parser = humantime::parse_duration)]
        timeout: Option<Duration>,
    },
    /// Compare a replicator's target exactly, and name the rows that differ
    Verify {
        name: String,
        #[command(flatten)]
        tables: Tables,
        /// What to compare the target with
        #[arg(long, default_value = "source", value_parser = against())]
        against: Against,
        /// Rewrite the rows that differ
        #[arg(long)]
        repair: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Reconcile a replicator's target with the bus, or the Snapshot with the source, and go on
    Resync {
        /// A replicator, or `snapshot`
        name: String,
        #[command(flatten)]
        tables: Tables,
    },
    /// Let a halted replicator try again
    Resume { name: String },
    /// Pass over the transaction that halted a replicator, and record that
    Skip {
        name: String,
        /// The transaction, as the halt's message gives it
        #[arg(long, value_name = "POSITION")]
        at: String,
    },
}

fn against() -> impl TypedValueParser<Value = Against> {
    PossibleValuesParser::new(["source", "snapshot"])
        .map(|side| if side == "source" { Against::Source } else { Against::Snapshot })
}

#[derive(Args)]
pub struct Tables {
    /// Only these tables, such as 'shop.*' or '!shop.tmp_*'; may be repeated
    #[arg(long, value_name = "PATTERN")]
    tables: Vec<String>,
}

impl Tables {
    pub fn patterns(self) -> Result<Option<Patterns>, Failure> {
        let given = Some(self.tables).filter(|tables| !tables.is_empty());
        given.map(Patterns::try_from).transpose().map_err(|why| Failure::Usage(format!("--tables: {why}")))
    }
}

impl Cli {
    /// On an error, all has been said.
    pub fn read() -> Result<Self, ExitCode> {
        Self::try_parse().map_err(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            console::tell(hide_passwords(error.to_string(), arguments()).trim_end());
            2.into()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_may_be_named_before_or_after_the_command() {
        for words in [["rowbus", "wait", "east", "-c", "a.toml"], ["rowbus", "-c", "a.toml", "wait", "east"]] {
            assert_eq!(Cli::try_parse_from(words).unwrap().config, PathBuf::from("a.toml"));
        }
    }

    #[test]
    fn a_misplaced_url_is_not_echoed() {
        for stray in ["mysql://u:hunter2@db", "--timeout=u:hunter2@db"] {
            let error = Cli::try_parse_from(["rowbus", "wait", "east", stray]).err().unwrap().to_string();
            assert!(error.contains("hunter2") && !hide_passwords(error, [stray.into()]).contains("hunter2"));
        }
    }
}
