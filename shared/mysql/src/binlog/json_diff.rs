//! The edits that MySQL logs in place of a document under `binlog_row_value_options=PARTIAL_JSON`.

use rowbus_model::json::{Json, MAX_DEPTH, key_order};

use super::input::Input;
use super::jsonb;

enum Edit {
    Replace(Json),
    Insert(Json),
    Remove,
}

enum Leg {
    Member(String),
    Index(usize),
    FromLast(usize),
}

/// Replaces `out` with the document `before` after `edits`. Both documents are in canonical form.
pub(super) fn apply(before: &[u8], mut edits: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut document = Json::decode(before).ok()?;
    while let Some(operation) = edits.byte() {
        let path = parse_path(str::from_utf8(edits.packed_slice()?).ok()?)?;
        let mut value = || {
            out.clear();
            jsonb::decode(edits.packed_slice()?, out)?;
            Json::decode(out).ok()
        };
        let edit = match operation {
            0 => Edit::Replace(value()?),
            1 => Edit::Insert(value()?),
            2 => Edit::Remove,
            _ => return None,
        };
        apply_edit(&mut document, &path, edit)?;
    }
    out.clear();
    document.encode(out);
    Some(())
}

fn apply_edit(document: &mut Json, path: &[Leg], edit: Edit) -> Option<()> {
    let (edit, (last, parents)) = match (edit, path.split_last()) {
        (Edit::Replace(value), _) => return seek(document, path).map(|old| *old = value),
        (edit, legs) => (edit, legs?),
    };
    let parent = seek(document, parents)?;
    match (find(parent, last)?, parent, last, edit) {
        (Ok(at), Json::Object(members), _, Edit::Remove) => _ = members.remove(at),
        (Ok(at), Json::Array(items), _, Edit::Remove) => _ = items.remove(at),
        (Err(at), Json::Object(members), Leg::Member(key), Edit::Insert(value)) => {
            members.insert(at, (key.clone(), value));
        }
        (Ok(at) | Err(at), Json::Array(items), _, Edit::Insert(value)) => items.insert(at, value),
        _ => return None,
    }
    Some(())
}

/// Where the child is, or else where it would go. None if the leg does not suit the parent.
fn find(parent: &Json, leg: &Leg) -> Option<Result<usize, usize>> {
    Some(match (parent, leg) {
        (Json::Object(members), Leg::Member(key)) => {
            members.binary_search_by(|member| key_order(member.0.as_bytes(), key.as_bytes()))
        }
        (Json::Array(items), &Leg::Index(at)) => Some(at).filter(|&at| at < items.len()).ok_or(items.len()),
        (Json::Array(items), &Leg::FromLast(back)) => items.len().checked_sub(back.saturating_add(1)).ok_or(0),
        _ => return None,
    })
}

fn seek<'j>(document: &'j mut Json, path: &[Leg]) -> Option<&'j mut Json> {
    path.iter().try_fold(document, |parent, leg| match (find(parent, leg)?.ok()?, parent) {
        (at, Json::Object(members)) => Some(&mut members[at].1),
        (at, Json::Array(items)) => Some(&mut items[at]),
        _ => None,
    })
}

/// As the server prints one: `$.name."odd name"[2][last-1]`.
fn parse_path(text: &str) -> Option<Vec<Leg>> {
    let (mut rest, mut legs) = (text.strip_prefix('$')?, Vec::new());
    while !rest.is_empty() && legs.len() < MAX_DEPTH {
        let (leg, after) = match rest.strip_prefix('.') {
            Some(member) if member.starts_with('"') => {
                let mut strings = serde_json::Deserializer::from_str(member).into_iter();
                (Leg::Member(strings.next()?.ok()?), member.get(strings.byte_offset()..)?)
            }
            Some(member) => {
                let (key, after) = member.split_at(member.find(['.', '[']).unwrap_or(member.len()));
                (Leg::Member(key.to_owned()), after)
            }
            None => {
                let (index, after) = rest.strip_prefix('[')?.split_once(']')?;
                let leg = match index.strip_prefix("last") {
                    Some("") => Leg::FromLast(0),
                    Some(back) => Leg::FromLast(back.strip_prefix('-')?.parse().ok()?),
                    None => Leg::Index(index.parse().ok()?),
                };
                (leg, after)
            }
        };
        legs.push(leg);
        rest = after;
    }
    rest.is_empty().then_some(legs)
}
