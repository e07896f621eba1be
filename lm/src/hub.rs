//! Downloading from the Hugging Face Hub, into the cache that its Python client uses.

use std::collections::BTreeSet;
use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hotloop::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::folder::{self, COMPANIONS, Folder};
use crate::json::Settings;
use crate::{Config, adapter};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// How long the Hub may stay silent.
const PATIENCE: Duration = Duration::from_secs(300);

/// Where models are downloaded from, and where they are kept.
#[derive(Clone, derive_more::Debug)]
#[debug("{endpoint}, cached in {}", cache.display())]
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    is_offline: bool,
}

/// Whether `name` is safe as one part of a path or of an address.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

impl Hub {
    /// The Hub at the address `endpoint`, with no token, and with `cache` as the folder of what was downloaded.
    pub fn new(endpoint: &str, cache: impl Into<PathBuf>) -> Hub {
        Hub {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.into(),
            token: None,
            is_offline: false,
        }
    }

    /// The Hub as `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` and `HF_HUB_OFFLINE` set it. Without `HF_TOKEN`,
    /// the token is that of `hf auth login`.
    pub fn from_environment() -> Result<Hub> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let caches =
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home.as_ref()?.join("hub")));
        let cache =
            cache.ok_or_else(|| error!(Invalid, "there is no home folder to download to; set HF_HOME"))?;
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok());
        let is_on = |value: String| matches!(&*value.to_ascii_lowercase(), "1" | "on" | "yes" | "true");
        Ok(Hub {
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            is_offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            ..Hub::new(variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co"), cache)
        })
    }

    /// Whether `name` has the form `owner/model`.
    pub fn is_name(name: &str) -> bool {
        name.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model))
    }

    /// Downloads what the cache lacks of the newest revision of a model or an adapter. A model that cannot be run is
    /// refused before its weights are downloaded. If the Hub does not answer, the cached revision serves, after a warning.
    /// An interrupted download starts that file again.
    pub fn download(&self, name: &str) -> Result<Folder> {
        ensure!(Hub::is_name(name), "{name:?} is not a name on the Hub, which has the form owner/model");
        let home = self.cache.join(format!("models--{}", name.replace('/', "--")));
        let at = |commit: &str| Folder { name: name.to_owned(), path: home.join("snapshots").join(commit) };
        let newest = home.join("refs").join("main");
        let cached =
            fs::read_to_string(&newest).ok().map(|commit| at(commit.trim())).filter(|own| own.path.is_dir());
        if self.is_offline {
            return cached.ok_or_else(|| {
                error!(Io, "{name} is not in {}, and HF_HUB_OFFLINE is set", self.cache.display())
            });
        }
        let agent = agent();
        let (commit, names) = match (self.list(&agent, name), cached) {
            (Err(cause), Some(cached)) => {
                log::warn!("{cause}; using the copy in {}", cached.path.display());
                return Ok(cached);
            }
            (listed, _) => listed?,
        };
        let folder = at(&commit);
        folder::create(&folder.path, None)?;
        let fetch = |file: &str| match names.contains(file) && !folder.path.join(file).exists() {
            true => self.fetch(&agent, &format!("{name}/resolve/{commit}/{file}"), &folder.path.join(file)),
            false => Ok(()),
        };
        ["config.json", adapter::CONFIG, adapter::WEIGHTS].into_iter().try_for_each(fetch)?;
        if names.contains("config.json") && !names.contains(adapter::CONFIG) {
            Config::of(&Settings::read(&folder.path.join("config.json"))?)?;
        }
        let weights = if names.contains(WHOLE) { WHOLE } else { INDEX };
        if !names.contains(weights) && !names.contains(adapter::WEIGHTS) {
            return Err(error!(Data, "{name} has no weights in safetensors files"));
        }
        COMPANIONS.into_iter().chain([weights]).try_for_each(fetch)?;
        if weights == INDEX && names.contains(INDEX) {
            let shards: serde_json::Map<_, _> =
                Settings::read(&folder.path.join(INDEX))?.required("weight_map")?;
            shards.values().filter_map(Value::as_str).try_for_each(fetch)?;
        }
        // Last, so that the cache names only whole revisions.
        if fs::read_to_string(&newest).ok().as_ref() != Some(&commit) {
            folder::create(&home.join("refs"), None)?;
            folder::replace(&newest, &mut commit.as_bytes())?;
        }
        Ok(folder)
    }

    fn get(&self, agent: &Agent, path: &str) -> Result<Body> {
        let address = format!("{}/{path}", self.endpoint);
        let mut request = agent.get(&address);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        request.call().map(|response| response.into_body()).map_err(|cause| match cause {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => error!(
                Io,
                "{address}: status {status}: there is no such model, or it is private or gated; for those, set HF_TOKEN"
            ),
            _ => error!(Io, "{address}: {cause}"),
        })
    }

    /// The newest commit, and the files at its top level.
    fn list(&self, agent: &Agent, name: &str) -> Result<(String, BTreeSet<String>)> {
        let body = self.get(agent, &format!("api/models/{name}/revision/main"))?;
        let about: Value =
            serde_json::from_reader(std::io::BufReader::new(body.into_reader())).unwrap_or_default();
        let listed =
            about["sha"].as_str().filter(|commit| is_plain(commit)).zip(about["siblings"].as_array());
        let (commit, files) =
            listed.ok_or_else(|| error!(Io, "{} did not list the files of {name}", self.endpoint))?;
        let names = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(|name| is_plain(name));
        Ok((commit.to_owned(), names.map(str::to_owned).collect()))
    }

    fn fetch(&self, agent: &Agent, path: &str, to: &Path) -> Result<()> {
        let body = self.get(agent, path)?;
        let style = ProgressStyle::with_template("{bar:24} {bytes}/{total_bytes} of {msg}, {eta} left");
        let bar = ProgressBar::new(body.content_length().unwrap_or(0))
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_message(to.file_name().unwrap_or_default().display().to_string())
            .with_finish(ProgressFinish::AndClear);
        folder::replace(to, &mut bar.wrap_read(body.into_reader()))
            .map_err(|cause| Error::new(cause.kind(), format!("{}/{path}: {cause}", self.endpoint)))
    }
}

/// It trusts the system's certificates, and follows the proxy variables. A redirect does not take the token to another host.
fn agent() -> Agent {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("hotloop/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_per_read(Some(PATIENCE))
        .build()
        .into()
}
