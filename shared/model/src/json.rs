//! The canonical form of a JSON value.
