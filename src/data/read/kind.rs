//! What a file is, judged by its content, so that one that cannot be read is at least named rightly.

use super::message::bad;
use crate::Error;

/// The first four bytes of llm.c's token files: for GPT-2's tokenizer, and for Llama 3's.
pub const LLM_C_MARKS: [[u8; 4]; 2] = [20_240_520i32.to_le_bytes(), 20_240_801i32.to_le_bytes()];

pub const AS_CSV: &str = "; save the table as CSV";
pub const AS_NPZ: &str = "; save its arrays with numpy.savez";
const AS_UTF8: &str = "; save it as UTF-8";
const PULL: &str = "; run `git lfs pull`";
const LFS_POINTER: Kind = Kind::Foreign("a Git LFS pointer", PULL);
const SAFETENSORS: Kind = Kind::Foreign("a safetensors file", "");
pub const WORKBOOK: Kind = Kind::Foreign("an Excel workbook", AS_CSV);

#[derive(Clone, Copy, PartialEq, Eq, derive_more::Display)]
pub enum Kind {
    #[display("an empty file")]
    Empty,
    #[display("an IDX file")]
    Idx,
    #[display("a NumPy .npy file")]
    Npy,
    /// Any zip archive that is not known as something else.
    #[display("a zip or .npz archive")]
    Npz,
    #[display("an llm.c token file")]
    LlmC,
    #[display("text")]
    Text,
    /// Text in a format that is no table.
    #[display("{_0}")]
    Markup(&'static str),
    /// A format's name, and what to do about it.
    #[display("{_0}")]
    Foreign(&'static str, &'static str),
    /// As `Foreign`, on signs that raw tokens can show by chance.
    #[display("{_0}")]
    Likely(&'static str, &'static str),
    /// `infer`'s extension for a format, and what to do about it. `None` is for the rest of its formats, whose
    /// magic numbers can be two bytes, which raw tokens show by chance.
    #[display("a file in {} format", _0.to_uppercase())]
    Inferred(&'static str, Option<&'static str>),
    #[display("binary data of an unknown kind")]
    Binary,
}

impl Kind {
    /// Only the formats that `infer` does not know have their magic numbers here.
    pub fn of(bytes: &[u8]) -> Kind {
        let begins = |magic: &[u8]| bytes.starts_with(magic);
        match bytes {
            [] => Kind::Empty,
            _ if begins(b"\x93NUMPY") => Kind::Npy,
            _ if LLM_C_MARKS.iter().any(|mark| begins(mark)) => Kind::LlmC,
            [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => SAFETENSORS,
            [0, 0, 0x08 | 0x09 | 0x0B..=0x0E, ..] => Kind::Idx,
            _ if begins(b"PAR1\x15") => Kind::Foreign("a Parquet file", AS_CSV),
            _ if begins(b"ARROW1\0") => Kind::Foreign("an Arrow or Feather file", AS_CSV),
            _ if begins(b"\x89HDF") => Kind::Foreign("an HDF5 file", AS_NPZ),
            _ if begins(b"MATLAB 5.0 MAT") || begins(b"MATLAB 7.3 MAT") => {
                Kind::Foreign("a MATLAB file", AS_NPZ)
            }
            _ if begins(b"version https://git-lfs") => LFS_POINTER,
            [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => Kind::Foreign("UTF-32 text", AS_UTF8),
            [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => Kind::Text,
            [0x80, 2..=5, .., b'.'] => Kind::Likely("a Python pickle", AS_NPZ),
            _ => Kind::infer(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes)),
        }
    }

    fn infer(bytes: &[u8]) -> Kind {
        let head = &bytes[..bytes.len().min(4096)];
        let start = Vec::from_iter(head.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(2));
        let format = infer::get(bytes).map_or("", |found| found.extension());
        let advice = match format {
            "zip" => return Kind::Npz,
            "xlsx" => return WORKBOOK,
            "doc" => return Kind::Foreign("an old Excel or Office file", AS_CSV),
            "html" => return Kind::Markup("an HTML page"),
            "xml" => return Kind::Markup("an XML document"),
            "docx" | "odt" | "rtf" => "; save it as plain text",
            "pdf" if start == b"%P" => "",
            "7z" | "bz2" | "gz" | "rar" | "xz" | "zst" => "; unpack it first",
            // Other magic numbers can be words: a table whose first column is BMI is no bitmap.
            _ if is_text(head) && matches!(&*start, b"{\"" | b"[{") => return Kind::Markup("JSON"),
            _ if is_text(head) || head.is_empty() => return Kind::Text,
            _ if is_bare_utf16(head) => return Kind::Likely("UTF-16 text with no byte-order mark", AS_UTF8),
            "tar" => "; unpack it first",
            "ods" | "sqlite" => AS_CSV,
            "elf" | "gif" | "jpg" | "png" => "",
            "" => return Kind::Binary,
            _ => return Kind::Inferred(format, None),
        };
        Kind::Inferred(format, Some(advice))
    }

    /// The error for a file of this kind, which is not among those that are `wanted`.
    pub fn is_not(self, name: &str, wanted: &str) -> Error {
        let advice = match self {
            Kind::Foreign(_, advice) | Kind::Likely(_, advice) | Kind::Inferred(_, Some(advice)) => advice,
            _ => "",
        };
        bad(name, format_args!("this is {self}, not {wanted}{advice}"))
    }

    /// The error for a file of this kind where lines of text or JSON are wanted.
    pub fn is_not_lines(self, name: &str) -> Error {
        match self {
            Kind::Foreign(what, AS_CSV) => {
                Kind::Foreign(what, "; save its rows as JSON lines").is_not(name, "text")
            }
            Kind::Foreign(_, AS_UTF8) | Kind::Likely(_, AS_UTF8) => {
                bad(name, format_args!("this is {self}{AS_UTF8}"))
            }
            _ => self.is_not(name, "text"),
        }
    }
}

/// What a file that begins with `head` is, unless it could be a damaged safetensors file.
pub(crate) fn kind_in_words(head: &[u8]) -> Option<String> {
    match Kind::of(head) {
        Kind::Empty | Kind::Idx | Kind::Binary | Kind::Likely(..) | Kind::Inferred(_, None) => None,
        Kind::Text if head.first().is_none_or(|first| !first.is_ascii()) => None,
        SAFETENSORS => None,
        LFS_POINTER => Some(format!("{LFS_POINTER}{PULL}")),
        kind => Some(kind.to_string()),
    }
}

/// Text has next to no control characters, where a tenth of random bytes are such.
fn is_text(bytes: &[u8]) -> bool {
    let control = bytes.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26 | 28..=31)).count();
    control <= bytes.len().div_ceil(64) && control * 8 < bytes.len()
}

fn is_bare_utf16(bytes: &[u8]) -> bool {
    [0, 1].into_iter().any(|high| {
        let half = |first: usize| bytes.iter().skip(first).step_by(2).copied();
        half(high).filter(|&byte| byte == 0).count() * 3 > bytes.len()
            && is_text(&Vec::from_iter(half(1 - high)))
    })
}
