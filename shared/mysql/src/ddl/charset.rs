//! Character sets, as far as names and labels need them. Values are never converted.

use encoding_rs::Encoding;
use rowbus_model::{Fault, Result};

use crate::catalog::Collations;

pub(crate) fn collation_name(collations: &Collations, id: u16) -> Result<String> {
    let unknown = || Fault::halt(format!("the binlog uses collation {id}, which the source does not list"));
    collations.name(id).map(str::to_owned).ok_or_else(unknown)
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Charset<'a>(&'a str);

impl<'a> Charset<'a> {
    pub(crate) const UTF8: Self = Self("utf8mb4");

    pub(crate) fn of(collation: &'a str) -> Self {
        Self(collation.split('_').next().unwrap_or_default())
    }

    /// Whether the two bytes are one character whose second byte could pass for a quote or a backslash.
    pub(super) fn is_pair(self, first: u8, second: u8) -> bool {
        first > 0x80
            && matches!(second, 0x40..=0x7e | 0x80..=0xfe)
            && match self.0 {
                "gbk" | "gb18030" => first < 0xff,
                "big5" => matches!(first, 0xa1..=0xf9),
                "sjis" | "cp932" => matches!(first, 0x81..=0x9f | 0xe0..=0xfc),
                _ => false,
            }
    }

    /// None if the bytes are not text, or are beyond ASCII in a character set that has no table here.
    pub(crate) fn decode(self, bytes: &[u8]) -> Option<String> {
        let encoding: &Encoding = match self.0 {
            "utf32" => {
                return bytes.as_chunks().0.iter().map(|&unit| char::from_u32(u32::from_be_bytes(unit))).collect();
            }
            "utf16" | "ucs2" => encoding_rs::UTF_16BE,
            "utf16le" => encoding_rs::UTF_16LE,
            "utf8mb4" | "utf8mb3" | "binary" => encoding_rs::UTF_8,
            "gb18030" | "gbk" | "gb2312" => encoding_rs::GB18030,
            "sjis" | "cp932" => encoding_rs::SHIFT_JIS,
            "ujis" | "eucjpms" => encoding_rs::EUC_JP,
            "euckr" => encoding_rs::EUC_KR,
            "koi8r" => encoding_rs::KOI8_R,
            "koi8u" => encoding_rs::KOI8_U,
            "latin7" => encoding_rs::ISO_8859_13,
            "macroman" => encoding_rs::MACINTOSH,
            "tis620" => encoding_rs::WINDOWS_874,
            // The web knows the other common ones by the same names, and also takes latin1 for cp1252.
            name => Encoding::for_label(name.as_bytes()).or(bytes.is_ascii().then_some(encoding_rs::UTF_8))?,
        };
        encoding.decode_without_bom_handling_and_without_replacement(bytes).map(Into::into)
    }
}
