//! Running a test's body in a process of its own, among stub libraries. Libraries are opened once in a
//! process, so nothing else can show what happens with other ones.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use super::Outcome;

const MARKER: &str = "HOTLOOP_TEST_CHILD";
const DRIVER_SOURCE: &str = include_str!("driver.c");

/// The child process that is about to run.
pub struct Child {
    folder: tempfile::TempDir,
    /// For further environment variables.
    pub command: Command,
    /// How many times to run it.
    pub runs: usize,
}

impl Child {
    /// Builds the library `file`, below the child's folder, from C source.
    pub fn library(&mut self, file: &str, source: &str) -> Outcome {
        let (path, code) = (self.folder.path().join(file), self.folder.path().join("stub.c"));
        fs::create_dir_all(path.parent().ok_or("no folder")?)?;
        fs::write(&code, source)?;
        let soname = format!("-Wl,-soname,{}", path.file_name().ok_or("no name")?.display());
        let built =
            Command::new("cc").args(["-shared", "-fPIC", &soname, "-o"]).args([path, code]).status()?;
        assert!(built.success(), "cannot build {file}");
        Ok(())
    }

    /// Builds a library whose `<prefix>GetProperty` tells `version`.
    pub fn versioned(&mut self, file: &str, prefix: &str, [major, minor, patch]: [u32; 3]) -> Outcome {
        let body = format!("*part = (int[]){{{major}, {minor}, {patch}}}[which]; return 0;");
        self.library(file, &format!("int {prefix}GetProperty(int which, int *part) {{ {body} }}"))
    }

    /// Puts the stub driver in the real one's place, with the settings that `driver.c` lists.
    pub fn driver(&mut self, settings: &[&str]) -> Outcome {
        let defines: String = settings.iter().map(|setting| format!("#define {setting}\n")).collect();
        self.command.env("LD_LIBRARY_PATH", self.folder.path().join("driver"));
        self.library("driver/libcuda.so.1", &(defines + DRIVER_SOURCE))
    }

    /// Makes `folders`, below the child's folder, the only ones that are searched.
    pub fn search(&mut self, folders: &[&str]) -> Outcome {
        let paths = env::join_paths(folders.iter().map(|name| self.folder.path().join(name)))?;
        self.command.env("HOTLOOP_CUDA_PATH", paths);
        Ok(())
    }

    /// The folder that holds the stubs.
    pub fn folder(&self) -> PathBuf {
        self.folder.path().to_owned()
    }
}

/// Calls `prepare` here, and runs the calling test again in a child, where `body` gets the stubs' folder.
pub fn in_child(prepare: impl FnOnce(&mut Child) -> Outcome, body: impl FnOnce(&Path) -> Outcome) -> Outcome {
    if let Some(folder) = env::var_os(MARKER) {
        return body(Path::new(&folder));
    }
    let test = std::thread::current().name().ok_or("a test's thread has its name")?.to_owned();
    let mut child =
        Child { folder: tempfile::tempdir()?, command: Command::new(env::current_exe()?), runs: 1 };
    child.command.args([&test, "--exact", "--include-ignored"]).env(MARKER, child.folder.path());
    child.command.env_remove("HOTLOOP_DEVICES").stdin(Stdio::null());
    prepare(&mut child)?;
    for _ in 0..child.runs {
        let output = child.command.output()?;
        let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && text.contains(" 1 passed"), "{}:\n{text}", output.status);
        assert!(!text.contains("panicked"), "{text}");
    }
    Ok(())
}
