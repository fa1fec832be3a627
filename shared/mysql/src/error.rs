//! What can go wrong with a server, and the one table that says whether to retry or to halt.

use rowbus_model::Fault;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message} (error {code})")]
    Server { code: u16, message: String },
    #[error("no connection to {server}: {cause}")]
    Disconnected { server: String, cause: std::io::Error },
    #[error("the server sent a malformed {0}")]
    Protocol(&'static str),
    /// The account, its password or the TLS settings do not suit the server.
    #[error("cannot log in to {server}: {reason}")]
    Login { server: String, code: Option<u16>, reason: String, worked_before: bool },
    #[error("a statement of {bytes} bytes is too large for {server}: raise its max_allowed_packet, now {limit}")]
    TooLarge { server: String, bytes: usize, limit: usize },
}

impl Error {
    pub const DATABASE_DENIED: u16 = 1044;
    pub const NO_SUCH_DATABASE: u16 = 1049;
    pub const NO_SUCH_COLUMN: u16 = 1054;
    pub const TABLE_DENIED: u16 = 1142;
    pub const NO_SUCH_TABLE: u16 = 1146;
    pub const NO_SUCH_INDEX: u16 = 1176;
    pub const LOCK_WAIT_TIMEOUT: u16 = 1205;
    pub const DEADLOCK: u16 = 1213;
    pub const PRIVILEGE_NEEDED: u16 = 1227;

    /// The server's own number for the error.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Server { code, .. } => Some(*code),
            Self::Login { code, .. } => *code,
            Self::Disconnected { .. } | Self::Protocol(_) | Self::TooLarge { .. } => None,
        }
    }

    pub fn is_missing_table(&self) -> bool {
        matches!(self.code(), Some(Self::NO_SUCH_DATABASE | Self::NO_SUCH_TABLE))
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.code(), Some(Self::DATABASE_DENIED | Self::TABLE_DENIED | Self::PRIVILEGE_NEEDED))
    }

    pub fn is_lock_conflict(&self) -> bool {
        matches!(self.code(), Some(Self::LOCK_WAIT_TIMEOUT | Self::DEADLOCK))
    }

    /// Reads an ERR packet.
    pub(crate) fn from_packet(packet: &[u8]) -> Self {
        let [_, low, high, rest @ ..] = packet else { return Self::Protocol("error packet") };
        let message = match rest {
            [b'#', _, _, _, _, _, after_state @ ..] => after_state,
            _ => rest,
        };
        Self::Server { code: u16::from_le_bytes([*low, *high]), message: String::from_utf8_lossy(message).into() }
    }
}

pub(crate) fn is_transient(code: u16) -> bool {
    matches!(
        code,
        // Starting, stopping or offline.
        1047 | 1053 | 1077..=1080 | 3032
        // Out of connections, threads, memory or disk.
        | 3 | 5 | 1021 | 1026 | 1030 | 1037 | 1040 | 1041 | 1114 | 1135 | 1203 | 1226 | 1461 | 1637
        // The network failed, or the host is blocked because it did.
        | 1042 | 1043 | 1129 | 1152 | 1154..=1161 | 1184 | 4031
        // Killed or timed out.
        | 1317 | 1927 | 1969 | 3024 | 3169
        // Lost to another transaction, or to DDL.
        | 1020 | 1180 | 1181 | 1205 | 1213 | 1412 | 1613..=1615 | 1684 | 1689 | 3058 | 3101 | 3572
        // Read-only, as during a failover.
        | 1290 | 1836
    )
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let retry = match &error {
            Error::Server { code, .. } => is_transient(*code),
            Error::Disconnected { .. } | Error::Protocol(_) => true,
            // What worked before is probably being rotated. What never did is a mistake in the configuration.
            Error::Login { worked_before, .. } => *worked_before,
            Error::TooLarge { .. } => false,
        };
        if retry { Self::Retry(error.to_string()) } else { Self::Halt(error.to_string()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadlocks_retry_and_unknown_errors_halt() {
        let fault = |packet: &[u8]| Fault::from(Error::from_packet(packet));
        assert_eq!(fault(b"\xff\xbd\x04#40001Deadlock"), Fault::retry("Deadlock (error 1213)"));
        assert_eq!(fault(b"\xff\x10\x04Too many"), Fault::retry("Too many (error 1040)"));
        assert!(fault(b"\xff\x0f\x27#HY000New").is_halt());
    }

    #[test]
    fn a_refused_login_halts_only_if_it_never_worked() {
        for worked_before in [false, true] {
            let error = Error::Login { server: "db".into(), code: Some(1045), reason: "denied".into(), worked_before };
            assert_eq!(Fault::from(error).is_halt(), !worked_before);
        }
    }
}
