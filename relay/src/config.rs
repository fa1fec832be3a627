//! The `[relay]` section.

use std::path::PathBuf;

use bytesize::ByteSize;
use rowbus_model::{Patterns, TxId};
use rowbus_mysql::Endpoint;
use rowbus_net::Address;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub source: Endpoint,
    pub password_file: Option<PathBuf>,
    pub tables: Option<Patterns>,
    pub listen: Option<Address>,
    /// The most memory that the queue takes.
    #[serde(default = "default_buffer")]
    pub buffer: ByteSize,
    /// Transactions to pass over if they would halt the Relay.
    #[serde(default, deserialize_with = "transaction_ids")]
    pub skip: Vec<TxId>,
}

fn default_buffer() -> ByteSize {
    ByteSize::mib(256)
}

fn transaction_ids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<TxId>, D::Error> {
    Vec::<String>::deserialize(deserializer)?.iter().map(|text| text.parse().map_err(D::Error::custom)).collect()
}
