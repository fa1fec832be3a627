//! The two ways in which a part can fail.

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// May pass by itself, so it is retried for ever.
    #[error("{0}")]
    Retry(String),
    /// Needs a person. The text says what happened, where, and what to do.
    #[error("{0}")]
    Halt(String),
}

impl Fault {
    pub fn retry(text: impl Into<String>) -> Self {
        Self::Retry(text.into())
    }

    pub fn halt(text: impl Into<String>) -> Self {
        Self::Halt(text.into())
    }

    /// Bytes that no version of the encoder wrote.
    pub fn malformed(what: impl std::fmt::Display) -> Self {
        Self::Halt(format!("malformed {what}"))
    }

    /// Says where it happened, and keeps the class.
    pub fn during(self, doing: impl std::fmt::Display) -> Self {
        match self {
            Self::Retry(text) => Self::Retry(format!("{doing}: {text}")),
            Self::Halt(text) => Self::Halt(format!("{doing}: {text}")),
        }
    }

    pub fn is_halt(&self) -> bool {
        matches!(self, Self::Halt(_))
    }
}

/// A full or busy disk may recover.
impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Retry(error.to_string())
    }
}
