//! How a command ends when its answer is not yes.

use std::fmt::Display;
use std::process::ExitCode;

use crate::console;

#[derive(Debug)]
pub enum Failure {
    /// Differences, a time-out, a halted part.
    No(String),
    /// Wrong usage or configuration.
    Usage(String),
}

impl Failure {
    pub fn no(why: impl Display) -> Self {
        Self::No(why.to_string())
    }

    pub fn report(self) -> ExitCode {
        let (code, text) = match self {
            Self::No(text) => (1, text),
            Self::Usage(text) => (2, text),
        };
        console::tell(&format!("rowbus: {}", hide_passwords(text, arguments())));
        code.into()
    }
}

pub fn arguments() -> impl Iterator<Item = String> {
    std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned())
}

/// Parsers quote the input that they refuse. This takes out every one of `inputs` that could hold a password.
pub fn hide_passwords(mut message: String, inputs: impl IntoIterator<Item = String>) -> String {
    for input in inputs {
        let is_option = input.starts_with("--");
        let input = input.split_once('=').filter(|_| is_option).map_or(input.as_str(), |(_, value)| value);
        let has_password = match input.rsplit_once('@') {
            Some((login, _)) => login.trim_start_matches("mysql://").contains(':'),
            None => input.contains("://"),
        };
        if has_password || input.to_lowercase().contains("password=") {
            message = message.replace(input, "...").replace(&format!("{input:?}"), "\"...\"");
        }
    }
    message
}
