//! Column types, and literals that favour the edges of each.

use super::Writer;
use super::table::Column;

#[derive(Clone, Copy)]
pub(super) enum Type {
    Integer { bytes: u32, unsigned: bool },
    Decimal { whole: usize, fraction: usize },
    Float,
    Double,
    Bit(u32),
    Year,
    Date,
    Time(u8),
    DateTime(u8),
    Timestamp(u8),
    Text { base: &'static str, charset: &'static str },
    Bytes(&'static str),
    Enum,
    Set,
    Json,
}

const TEXTS: &[&str] =
    &["", " ", "a ", "A", "it''s", "back\\\\slash", "\\0", "\\n\\r", "%_?", "é€ß", "漢字", "😀", "NULL"];
const FLOATS: &[&str] = &["0e0", "-0e0", "1.17549435e-38", "3.402823466e38", "-16777217e0", "1e-45", "0.1e0"];
const DOUBLES: &[&str] = &["0e0", "-0e0", "1.7976931348623157e308", "5e-324", "9007199254740993e0", "0.1e0"];
const DATES: &[&str] = &["0000-00-00", "1000-01-01", "2020-00-00", "2021-02-31", "2024-02-29", "9999-12-31"];
const TIMES: &[&str] = &["00:00:00", "-00:00:00", "-00:00:01", "23:59:58", "838:59:58", "-838:59:58", "100:00:00"];
const INSTANTS: &[&str] = &["1970-01-01 00:00:01", "2038-01-19 03:14:06", "2021-03-14 02:30:00", "2021-11-07 01:30:00"];
const LEAVES: &[&str] = &["NULL", "TRUE", "-1", "18446744073709551615", "1.50", "1e100", "'é\"'", "DATE '2020-02-29'"];

impl Type {
    pub fn sql(self) -> String {
        match self {
            Self::Integer { bytes, unsigned } => format!("INT{bytes}{}", if unsigned { " UNSIGNED" } else { "" }),
            Self::Decimal { whole, fraction } => format!("DECIMAL({},{fraction})", whole + fraction),
            Self::Float => "FLOAT".into(),
            Self::Double => "DOUBLE".into(),
            Self::Bit(bits) => format!("BIT({bits})"),
            Self::Year => "YEAR".into(),
            Self::Date => "DATE".into(),
            Self::Time(digits) => format!("TIME({digits})"),
            Self::DateTime(digits) => format!("DATETIME({digits})"),
            Self::Timestamp(digits) => format!("TIMESTAMP({digits})"),
            Self::Text { base, charset } => format!("{base} CHARACTER SET {charset}"),
            Self::Bytes(base) => base.into(),
            Self::Enum => "ENUM('b', 'a', '2', '')".into(),
            Self::Set => "SET('x', 'y', 'z', '1')".into(),
            Self::Json => "JSON".into(),
        }
    }

    /// A value that every server takes as a default, if there is one.
    pub fn plain_value(self) -> Option<&'static str> {
        match self {
            Self::Integer { .. } | Self::Decimal { .. } | Self::Float | Self::Double | Self::Bit(_) => Some("1"),
            Self::Date | Self::DateTime(_) | Self::Timestamp(_) => Some("'2001-02-03'"),
            Self::Text { base, .. } if base.contains("CHAR") => Some("'x y'"),
            Self::Enum => Some("'a'"),
            _ => None,
        }
    }

    /// Whether `MODIFY` turns any other such type into it without an error.
    pub fn is_number(self) -> bool {
        matches!(self, Self::Integer { .. } | Self::Decimal { .. } | Self::Double)
    }
}

impl Writer {
    pub(super) fn new_type(&mut self) -> Type {
        match self.random.u32(..19) {
            0..3 => Type::Integer { bytes: self.pick(&[1, 2, 3, 4, 8]), unsigned: self.one_in(2) },
            3 => Type::Decimal { whole: self.random.usize(1..=35), fraction: self.random.usize(..=30) },
            4 => Type::Float,
            5 => Type::Double,
            6 => Type::Bit(self.random.u32(1..=64)),
            7 => self.pick(&[Type::Year, Type::Date]),
            8 => Type::Time(self.random.u8(..=6)),
            9 => Type::DateTime(self.random.u8(..=6)),
            10 => Type::Timestamp(self.random.u8(..=6)),
            11..15 => Type::Text {
                base: self.pick(&["CHAR(5)", "CHAR(100)", "VARCHAR(10)", "VARCHAR(300)", "TINYTEXT", "MEDIUMTEXT"]),
                charset: self.pick(&["utf8mb4", "utf8mb4", "utf8mb3", "latin1", "gbk", "utf16", "cp1251"]),
            },
            15 => Type::Bytes(self.pick(&["BINARY(4)", "VARBINARY(300)", "BLOB", "LONGBLOB"])),
            16 => self.pick(&[Type::Enum, Type::Set]),
            _ => Type::Json,
        }
    }

    pub(super) fn value(&mut self, column: &Column) -> String {
        if column.nullable && self.one_in(6) {
            return "NULL".into();
        }
        match column.kind {
            Type::Integer { bytes, unsigned } => {
                let span = 1i128 << (8 * bytes);
                let least = if unsigned { 0 } else { -span / 2 };
                let any = self.random.i128(least..least + span);
                self.pick(&[least, least + span - 1, 0, 1, any]).to_string()
            }
            Type::Decimal { whole, fraction } => {
                format!("{}0{}.{}0", self.pick(&["", "-"]), self.digits(whole), self.digits(fraction))
            }
            Type::Float | Type::Double if self.one_in(2) => {
                format!("{:e}", (self.random.f64() - 0.5) * 10f64.powi(self.random.i32(-30..30)))
            }
            Type::Float => self.pick(FLOATS).into(),
            Type::Double => self.pick(DOUBLES).into(),
            Type::Bit(bits) => (self.random.u64(..) >> (64 - bits)).to_string(),
            Type::Year => self.pick(&["0", "1901", "2000", "2155"]).into(),
            Type::Date => format!("'{}'", self.pick(DATES)),
            Type::Time(digits) => format!("'{}.{}0'", self.pick(TIMES), self.digits(digits.into())),
            Type::DateTime(digits) => format!("'{} 23:59:58.{}0'", self.pick(DATES), self.digits(digits.into())),
            Type::Timestamp(_) if self.one_in(6) => "'0000-00-00 00:00:00'".into(),
            Type::Timestamp(digits) => format!("'{}.{}0'", self.pick(INSTANTS), self.digits(digits.into())),
            Type::Text { .. } if self.one_in(8) => {
                format!("REPEAT('{}', {})", self.pick(TEXTS), self.random.u32(..400))
            }
            Type::Text { .. } => format!("'{}{}'", self.pick(TEXTS), self.pick(TEXTS)),
            Type::Bytes(_) => {
                let bytes = (0..self.random.usize(..5)).map(|_| self.pick(&["00", "20", "27", "5c", "80", "ff"]));
                format!("x'{}'", bytes.collect::<String>())
            }
            Type::Enum => self.random.u32(..=4).to_string(),
            Type::Set => self.random.u32(..16).to_string(),
            Type::Json => self.document(2),
        }
    }

    /// Up to `most` digits, rich in zeros and nines.
    fn digits(&mut self, most: usize) -> String {
        let count = if self.one_in(2) { most } else { self.random.usize(..=most) };
        (0..count).map(|_| self.pick(&['0', '0', '9', '9', '1', '5', '7'])).collect()
    }

    fn document(&mut self, depth: u32) -> String {
        let object = self.one_in(2);
        let members = (0..self.random.usize(..4)).map(|_| {
            let value = if depth > 0 && self.one_in(3) { self.document(depth - 1) } else { self.pick(LEAVES).into() };
            if object { format!("'{}', {value}", self.pick(&["b", "a", "aa", "", "é"])) } else { value }
        });
        format!("JSON_{}({})", if object { "OBJECT" } else { "ARRAY" }, members.collect::<Vec<_>>().join(", "))
    }
}
