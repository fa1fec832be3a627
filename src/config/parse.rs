//! TOML to types, with messages that say where the mistake is. They never quote a line, which may hold a password.

use std::io::{ErrorKind, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::failure::hide_passwords;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn read(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text)) {
        Ok(length) if length as u64 == MAX_FILE_BYTES => Err("it is too large to be a configuration file".into()),
        Ok(_) => Ok(text),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err("no such file; name the configuration with -c FILE".into())
        }
        Err(error) if error.kind() == ErrorKind::InvalidData => Err("it is not UTF-8 text: save it as UTF-8".into()),
        Err(error) => Err(error.to_string()),
    }
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let text = text.trim_start_matches('\u{feff}');
    let table: Table = toml::from_str(text).map_err(|error| locate(text, &error, error.message()))?;
    toml::from_str(text).map_err(|error| {
        let mut inputs = Vec::new();
        collect_strings(Value::Table(table), &mut inputs);
        locate(text, &error, &reword(&hide_passwords(error.message().into(), inputs)))
    })
}

fn collect_strings(value: Value, out: &mut Vec<String>) {
    match value {
        Value::String(text) => out.push(text),
        Value::Array(items) => items.into_iter().for_each(|item| collect_strings(item, out)),
        Value::Table(table) => table.into_iter().for_each(|(key, item)| {
            out.push(key);
            collect_strings(item, out);
        }),
        _ => {}
    }
}

fn locate(text: &str, error: &toml::de::Error, message: &str) -> String {
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return message.into() };
    let line = before.matches('\n').count() + 1;
    let key = before.rsplit('\n').next().and_then(|start| start.split_once('=')).map(|(key, _)| key.trim());
    match key.filter(|key| key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')) {
        Some(key) => format!("line {line}: `{key}`: {message}"),
        None => format!("line {line}: {message}"),
    }
}

/// Puts serde's words, which are about Rust, in terms of the file.
fn reword(message: &str) -> String {
    if let Some((key, known)) = message.strip_prefix("unknown field `").and_then(|rest| rest.split_once("`, expected"))
    {
        let known: Vec<_> = known.split('`').skip(1).step_by(2).collect();
        let likeness = |candidate: &str| strsim::jaro_winkler(&key.to_lowercase(), candidate);
        let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(&"");
        return format!("unknown key `{key}`; did you mean `{nearest}`? The keys here are {}", known.join(", "));
    }
    let message = match message.split_once("expected struct ") {
        Some((found, _)) => format!("{found}expected a section, such as [relay] or [replicator.NAME]"),
        None => message.replace("expected a sequence", "expected a list in [brackets]"),
    };
    message.replace("missing field", "this section needs the key").replace("unknown variant", "unknown value")
}
