//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::io::Cursor;

use zip::ZipArchive;

use super::file::{Bytes, Input, read_all};
use super::kind::{AS_CSV, AS_NPZ, Kind, WORKBOOK};
use super::message::{bad, listed};
use super::parts::{self, Role};
use super::samples::Samples;
use crate::Result;

/// What `infer` takes for a plain zip archive, by a member's name. It knows only some orders of a workbook's members.
const ZIPPED: [(&str, Kind); 3] = [
    ("/data.pkl", Kind::Foreign("a PyTorch file", AS_NPZ)),
    (".iwa", Kind::Foreign("a Numbers or Pages document", AS_CSV)),
    ("xl/workbook.xml", WORKBOOK),
];

/// An archive that holds at least one array.
pub struct Npz<'a> {
    name: &'a str,
    archive: ZipArchive<Cursor<&'a [u8]>>,
    members: Vec<String>,
}

impl<'a> Npz<'a> {
    pub fn open(input: &'a Input) -> Result<Npz<'a>> {
        let name = &input.name;
        let damaged = |cause: &dyn std::error::Error| {
            bad(name, format_args!("the zip archive is damaged or cut: {cause}"))
        };
        let mut archive = ZipArchive::new(Cursor::new(&*input.bytes)).map_err(|cause| damaged(&cause))?;
        let mut members = Vec::new();
        for index in 0..archive.len() {
            let member = archive.by_index_raw(index).map_err(|cause| damaged(&cause))?;
            members.push(String::from_utf8_lossy(member.name_raw()).replace(char::is_control, " "));
        }
        let holds = |end: &str| members.iter().any(|member| member.to_lowercase().ends_with(end));
        if !holds(".npy") {
            return Err(match ZIPPED.iter().find(|format| holds(format.0)) {
                Some((_, kind)) => kind.is_not(name, "a table or arrays of samples"),
                None => {
                    bad(name, format_args!("this is a zip archive of {}; unpack it first", listed(&members)))
                }
            });
        }
        Ok(Npz { name, archive, members })
    }

    fn member(&mut self, index: usize, limit: usize) -> Result<Input> {
        let name = format!("{}, {}", self.name, self.members[index]);
        let failed = |cause: &dyn std::error::Error| bad(&name, format_args!("cannot unpack it: {cause}"));
        let member = self.archive.by_index(index).map_err(|cause| failed(&cause))?;
        let bytes = read_all(&name, member, Vec::new(), limit, |cause| failed(&cause))?;
        Input::new(name, Bytes::Owned(bytes), limit)
    }

    /// Adds the training and test parts to `samples`.
    pub fn read(mut self, limit: usize, samples: &mut Samples) -> Result<()> {
        let (name, members) = (self.name, self.members.clone());
        parts::read(name, &members, |index| self.member(index, limit), samples)?;
        let unused = Vec::from_iter(members.iter().filter(|member| Role::of(member).is_none()));
        if !unused.is_empty() {
            log::warn!("{name}: not using {}", listed(unused));
        }
        Ok(())
    }

    /// The array of inputs to predict from.
    pub fn inputs(mut self, limit: usize) -> Result<Input> {
        self.member(parts::to_predict(self.name, &self.members)?, limit)
    }
}
