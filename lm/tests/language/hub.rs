//! Downloading, from a stand-in for the Hub on this machine.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use hotloop_lm::{Hub, Model};
use serde_json::json;
use tempfile::tempdir;

use crate::support::{Outcome, assert_fails, built, fixture, with_warnings};

#[derive(Default)]
struct Served {
    /// Of the model `owner/tiny`.
    files: BTreeMap<String, Vec<u8>>,
    /// The file that ends early.
    cut: &'static str,
    is_down: bool,
    /// The files that were asked for.
    asked: Vec<String>,
    /// Where a request for a file is sent on to, in place of `/owner`.
    moved_to: Option<String>,
    /// Whether each request had a token.
    tokens: Vec<bool>,
}

impl Served {
    /// The status, the length that is claimed, and the body.
    fn answer(&mut self, path: &str) -> (u32, usize, Vec<u8>) {
        let file =
            path.strip_prefix("/owner/tiny/resolve/abc123/").and_then(|name| self.files.get_key_value(name));
        if self.is_down {
            (503, 0, Vec::new())
        } else if path == "/api/models/owner/tiny/revision/main" {
            let files = Vec::from_iter(self.files.keys().map(|name| json!({"rfilename": name})));
            let body = json!({"sha": "abc123", "siblings": files}).to_string();
            (200, body.len(), body.into())
        } else if let Some((name, bytes)) = file {
            self.asked.push(name.clone());
            (200, bytes.len(), bytes[..bytes.len() - usize::from(name == self.cut)].to_vec())
        } else {
            (404, 0, Vec::new())
        }
    }
}

/// Serves the tiny model, and returns the address.
fn serve() -> Outcome<(String, Arc<Mutex<Served>>)> {
    let (listener, mut served) = (TcpListener::bind("127.0.0.1:0")?, Served::default());
    for entry in fixture("model").read_dir()? {
        let entry = entry?;
        served.files.insert(entry.file_name().display().to_string(), fs::read(entry.path())?);
    }
    served.files.insert("pytorch_model.bin".to_owned(), vec![0]);
    let (address, served) = (format!("http://{}", listener.local_addr()?), Arc::new(Mutex::new(served)));
    let shared = served.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = Vec::from_iter(
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let (path, mut served) = (head[0].split(' ').nth(1).unwrap(), shared.lock().unwrap());
            served.tokens.push(head.iter().any(|line| line.ends_with("Bearer secret")));
            let (status, len, body) = match served.moved_to.clone().zip(path.strip_prefix("/owner")) {
                Some((to, rest)) => (format!("307 -\r\nLocation: {to}{rest}"), 0, Vec::new()),
                None => {
                    let (status, len, body) = served.answer(
                        &path
                            .split_once("/moved")
                            .map_or(path.to_owned(), |(_, rest)| format!("/owner{rest}")),
                    );
                    (format!("{status} -"), len, body)
                }
            };
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n");
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    Ok((address, served))
}

#[test]
fn each_file_is_downloaded_once_and_whole_and_serves_when_the_hub_is_down() -> Outcome {
    let ((address, served), cache) = (serve()?, tempdir()?);
    let (hub, served) = (Hub::new(&address, cache.path()), || served.lock().unwrap());
    let snapshot = cache.path().join("models--owner--tiny/snapshots/abc123");
    served().cut = "model.safetensors";
    assert_fails(hub.download("owner/tiny"), &["model.safetensors"]);
    assert_eq!(snapshot.read_dir()?.count(), 5);
    served().is_down = true;
    assert_fails(hub.download("owner/tiny"), &["503"]);

    let files = std::mem::take(&mut served().files);
    *served() = Served { files, ..Served::default() };
    let folder = hub.download("owner/tiny")?;
    assert_eq!((folder.name(), folder.path()), ("owner/tiny", &*snapshot));
    hub.download("owner/tiny")?;
    assert_eq!(served().asked, ["model.safetensors"]);

    served().is_down = true;
    let (folder, warnings) = with_warnings(|| hub.download("owner/tiny"))?;
    assert!(warnings.contains("503; using the copy in"), "{warnings}");
    assert_eq!(built(Model::open(&folder))?.0.config().vocabulary, 288);
    Ok(())
}

#[test]
fn a_model_that_is_missing_or_cannot_be_run_costs_no_download_of_weights() -> Outcome {
    let ((address, served), cache) = (serve()?, tempdir()?);
    let hub = Hub::new(&address, cache.path());
    assert_fails(hub.download("owner/other"), &["status 404", "HF_TOKEN"]);
    assert_fails(hub.download("../tiny"), &["owner/model"]);
    served.lock().unwrap().files.insert("config.json".to_owned(), br#"{"model_type": "bert"}"#.into());
    assert_fails(hub.download("owner/tiny"), &["model_type is \"bert\""]);
    assert_eq!(served.lock().unwrap().asked, ["config.json"]);
    Ok(())
}

#[test]
fn a_page_in_the_place_of_a_file_is_not_kept() -> Outcome {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let ((address, served), cache) = (serve()?, tempdir()?);
        let hub = Hub::new(&address, cache.path());
        let good = served.lock().unwrap().files.insert(name.to_owned(), b"<!DOCTYPE html><p>Log in".into());
        assert_fails(hub.download("owner/tiny"), &[name]);
        served.lock().unwrap().files.insert(name.to_owned(), good.unwrap());
        assert_eq!(
            fs::read(hub.download("owner/tiny")?.path().join(name))?,
            fs::read(fixture("model").join(name))?
        );
    }
    Ok(())
}

#[test]
fn the_token_stays_with_the_hub_and_a_password_out_of_messages() -> Outcome {
    let [(address, served), (other_address, other)] = [serve()?, serve()?];
    for to in [
        "/moved".to_owned(),
        "/from/http://hub/moved".to_owned(),
        format!("{address}/moved"),
        format!("{other_address}/moved"),
    ] {
        served.lock().unwrap().moved_to = Some(to);
        Hub::new(&address, tempdir()?.path()).token("secret").download("owner/tiny")?;
    }
    assert!(served.lock().unwrap().tokens.iter().all(|&has_token| has_token));
    assert_eq!(other.lock().unwrap().tokens, [false; 6]);

    let hub = Hub::new(&address.replace("://", "://me:sesame@"), tempdir()?.path());
    let text = format!("{hub:?} {}", hub.download("owner/other").unwrap_err());
    assert!(text.contains(&format!("{address}/api")) && !text.contains("sesame"), "{text}");
    Ok(())
}
