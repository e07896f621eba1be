//! Finding the images in a folder, with the classes and parts that its subfolders stand for.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use hotloop::{Error, ErrorKind, Result};

use super::decode::format_of;

const EXTENSIONS: [&str; 5] = ["jpg", "jpeg", "jfif", "png", "webp"];
/// What systems leave in folders, beside names that begin with a full stop.
const LITTER: [&str; 4] = ["thumbs.db", "desktop.ini", "__macosx", "@eadir"];
const TRAIN: &[&str] = &["train", "training"];
/// The first of these that is there is held out.
const HELD_OUT: &[&str] = &["val", "valid", "validation", "test", "testing"];
/// Only links that lead in a circle nest deeper.
const DEEPEST: usize = 16;
const MOST_NAMED: usize = 8;

/// The images of each class, by its folder.
pub type Classes = Vec<(PathBuf, Vec<PathBuf>)>;

pub fn bad(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Data, format!("{}: {problem}", path.display()))
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn is_named_as_image(path: &Path) -> bool {
    path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// The subfolders and the files, each in the order of their names.
fn entries(folder: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.map_err(|cause| Error::io(folder, &cause))?;
    paths.retain(|path| !name_of(path).starts_with('.') && !LITTER.contains(&&*name_of(path).to_lowercase()));
    paths.sort();
    Ok(paths.into_iter().partition(|path| path.is_dir()))
}

/// Whether `path` is a folder with images in or just below it, and with no table or arrays of samples.
pub fn holds_images(path: &Path) -> bool {
    fn search(folder: &Path, depth: usize) -> bool {
        let (folders, files) = entries(folder).unwrap_or_default();
        files.iter().any(|file| is_named_as_image(file))
            || depth > 0 && folders.iter().any(|own| search(own, depth - 1))
    }
    let is_data = |file: &PathBuf| {
        let name = name_of(file).to_lowercase();
        (name.contains("train") || name.contains("test"))
            && [".csv", ".tsv", "ubyte"].iter().any(|own| name.contains(own))
            || [".npy", ".idx"].iter().any(|own| name.contains(own))
    };
    entries(path).is_ok_and(|(_, files)| !files.iter().any(is_data)) && search(path, 3)
}

/// What a search has passed over.
#[derive(Default)]
struct Search {
    others: Vec<String>,
    /// Files that are named as images but are none, with the reason.
    broken: Vec<String>,
}

fn listed(all: &[String], separator: &str) -> String {
    let more =
        if all.len() > MOST_NAMED { format!(" and {} more", all.len() - MOST_NAMED) } else { String::new() };
    all[..all.len().min(MOST_NAMED)].join(separator) + &more
}

impl Search {
    /// The images at any depth. A file's first bytes decide whether it is one.
    fn images(&mut self, folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
        if depth > DEEPEST {
            return Err(bad(
                folder,
                format_args!("the folders nest more than {DEEPEST} deep; does a link lead back?"),
            ));
        }
        let ((folders, files), mut found) = (entries(folder)?, Vec::new());
        // Opening a pipe would wait for its writer.
        for file in files.into_iter().filter(|file| file.is_file() || !file.exists()) {
            let mut head = Vec::new();
            let read = File::open(&file).and_then(|own| own.take(16).read_to_end(&mut head));
            match read.map_err(|cause| cause.to_string()).and_then(|_| format_of(&head)) {
                Ok(_) => found.push(file),
                Err(cause) if is_named_as_image(&file) => {
                    self.broken.push(format!("{}: {cause}", file.display()))
                }
                Err(_) => self.others.push(file.display().to_string()),
            }
        }
        for folder in folders {
            found.extend(self.images(&folder, depth + 1)?);
        }
        Ok(found)
    }

    fn classes(&mut self, part: &Path) -> Result<Classes> {
        let ((folders, files), mut classes) = (entries(part)?, Vec::new());
        self.others.extend(files.iter().map(|file| file.display().to_string()));
        for folder in folders {
            match self.images(&folder, 0)? {
                images if images.is_empty() => self.others.push(folder.display().to_string()),
                images => classes.push((folder, images)),
            }
        }
        if classes.is_empty() && self.broken.is_empty() {
            return Err(bad(
                part,
                "expected a subfolder of PNG, JPEG or WebP images for each class, and found none",
            ));
        }
        Ok(classes)
    }

    fn finish(self) -> Result<()> {
        if !self.broken.is_empty() {
            return Err(Error::new(ErrorKind::Data, listed(&self.broken, "; ")));
        } else if !self.others.is_empty() {
            log::warn!("leaving out {}", listed(&self.others, ", "));
        }
        Ok(())
    }
}

/// One image, or all below a folder.
pub fn unlabelled(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut search = Search::default();
    let found = search.images(path, 0)?;
    search.finish()?;
    if found.is_empty() { Err(bad(path, "there are no PNG, JPEG or WebP images here")) } else { Ok(found) }
}

/// The classes to train on, and those of the held-out part if the folder has one.
pub fn labelled(root: &Path) -> Result<(Classes, Option<Classes>)> {
    if root.is_file() {
        return Err(bad(
            root,
            "this is a file, and the model takes a folder with a subfolder of images for each class",
        ));
    }
    let (folders, mut search) = (entries(root)?.0, Search::default());
    let has_classes = |folder: &&PathBuf| entries(folder).is_ok_and(|(folders, _)| !folders.is_empty());
    let find = |names: &[&str]| {
        let named = |name: &&str| {
            folders.iter().filter(has_classes).find(|own| name_of(own).eq_ignore_ascii_case(name))
        };
        names.iter().find_map(named)
    };
    // A folder of trains is a class, and so holds no folders of classes.
    let Some(train) = find(TRAIN) else {
        let classes = search.classes(root)?;
        return search.finish().map(|()| (classes, None));
    };
    let held_out = find(HELD_OUT);
    let unused = folders.iter().filter(|&own| own != train && Some(own) != held_out);
    search.others.extend(unused.map(|own| own.display().to_string()));
    let parts = (search.classes(train)?, held_out.map(|own| search.classes(own)).transpose()?);
    search.finish().map(|()| parts)
}
