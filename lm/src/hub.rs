//! Downloading from the Hugging Face Hub, into the cache that its Python client uses.

use std::collections::BTreeSet;
use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hotloop::{Error, Result, WeightFiles};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::folder::{self, COMPANIONS, Folder, INDEX, WHOLE};
use crate::json::Settings;
use crate::{Config, adapter};

/// How long the Hub may stay silent.
const PATIENCE: Duration = Duration::from_secs(300);
/// The same for the list of a model's files, which even a cached model waits for.
const LISTING_PATIENCE: Duration = Duration::from_secs(15);
const MOST_REDIRECTS: usize = 10;

/// Where models are downloaded from, and where they are kept.
#[derive(Clone, derive_more::Debug)]
#[debug("{}, cached in {}", shown(endpoint), cache.display())]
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

/// The scheme with the authority, and the rest.
fn split_origin(address: &str) -> (&str, &str) {
    let scheme = address.find("://").filter(|&end| !address[..end].contains('/'));
    let start = scheme.map_or(0, |end| end + 3);
    address.split_at(address[start..].find('/').map_or(address.len(), |slash| start + slash))
}

/// Without any user and password.
fn shown(address: &str) -> String {
    let (origin, rest) = split_origin(address);
    let Some((user, host)) = origin.rsplit_once('@') else { return address.to_owned() };
    format!("{}{host}{rest}", user.find("://").map_or("", |scheme| &user[..scheme + 3]))
}

/// Fails if a downloaded file is cut, or is a proxy's page.
fn check(file: &Path) -> Result<()> {
    match file.extension().and_then(|end| end.to_str()) {
        Some("safetensors") => WeightFiles::open(file).map(drop),
        Some("json") => Settings::read(file).map(drop),
        _ => Ok(()),
    }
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
        // No shell expands the `~` of a variable that comes from a file.
        let place = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(
                path.strip_prefix("~")
                    .ok()
                    .zip(env::home_dir())
                    .map_or(path.clone(), |(rest, home)| home.join(rest)),
            )
        };
        let caches = place("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = place("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = place("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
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

    /// Sends this access token to the Hub, and to no other address.
    #[must_use]
    pub fn token(self, token: &str) -> Hub {
        Hub { token: Some(token.to_owned()), ..self }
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
            for shard in shards.values().filter_map(Value::as_str) {
                if !names.contains(shard) {
                    let reason = "the Hub does not list it, or its name is not of letters, digits and -_.";
                    return Err(error!(Data, "{name}: cannot download the shard {shard:?}: {reason}"));
                }
                fetch(shard)?;
            }
        }
        // Last, so that the cache names only whole revisions.
        if fs::read_to_string(&newest).ok().as_ref() != Some(&commit) {
            folder::create(&home.join("refs"), None)?;
            folder::replace(&newest, &mut commit.as_bytes())?;
        }
        Ok(folder)
    }

    /// The token follows redirects only within the Hub's own scheme, host and port.
    fn call(&self, agent: &Agent, mut address: String, patience: Duration) -> Result<Body, ureq::Error> {
        let (origin, _) = split_origin(&self.endpoint);
        let request = |address: &str| agent.get(address).config().timeout_per_read(Some(patience));
        if let Some(token) = &self.token {
            for _ in 0..MOST_REDIRECTS {
                let request = request(&address).max_redirects(0).build();
                let response = request.header("Authorization", format!("Bearer {token}")).call()?;
                let next = response.headers().get("Location").filter(|_| response.status().is_redirection());
                let Some(next) = next.and_then(|next| next.to_str().ok()) else {
                    return Ok(response.into_body());
                };
                match split_origin(next) {
                    (own, path) if own == shown(origin) || own.is_empty() && !path.starts_with("//") => {
                        address = format!("{origin}{path}")
                    }
                    (own, _) if own.contains("://") => return Ok(agent.get(next).call()?.into_body()),
                    _ => break,
                }
            }
        }
        Ok(request(&address).build().call()?.into_body())
    }

    fn get(&self, agent: &Agent, path: &str, patience: Duration) -> Result<Body> {
        let address = format!("{}/{path}", shown(&self.endpoint));
        self.call(agent, format!("{}/{path}", self.endpoint), patience).map_err(|cause| match cause {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => error!(
                Io,
                "{address}: status {status}: there is no such model, or it is private or gated; for those, set HF_TOKEN"
            ),
            _ => error!(Io, "{address}: {}", cause.to_string().replace(&self.endpoint, &shown(&self.endpoint))),
        })
    }

    /// The newest commit, and the files at its top level.
    fn list(&self, agent: &Agent, name: &str) -> Result<(String, BTreeSet<String>)> {
        let body = self.get(agent, &format!("api/models/{name}/revision/main"), LISTING_PATIENCE)?;
        let about: Value =
            serde_json::from_reader(std::io::BufReader::new(body.into_reader())).unwrap_or_default();
        let listed =
            about["sha"].as_str().filter(|commit| is_plain(commit)).zip(about["siblings"].as_array());
        let (commit, files) =
            listed.ok_or_else(|| error!(Io, "{} did not list the files of {name}", shown(&self.endpoint)))?;
        let names = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(|name| is_plain(name));
        Ok((commit.to_owned(), names.map(str::to_owned).collect()))
    }

    fn fetch(&self, agent: &Agent, path: &str, to: &Path) -> Result<()> {
        let body = self.get(agent, path, PATIENCE)?;
        let style = ProgressStyle::with_template("{bar:24} {bytes}/{total_bytes} of {msg}, {eta} left");
        let bar = ProgressBar::new(body.content_length().unwrap_or(0))
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_message(to.file_name().unwrap_or_default().display().to_string())
            .with_finish(ProgressFinish::AndClear);
        folder::replace(to, &mut bar.wrap_read(body.into_reader()))
            .and_then(|()| check(to).inspect_err(|_| _ = fs::remove_file(to)))
            .map_err(|cause| Error::new(cause.kind(), format!("{}/{path}: {cause}", shown(&self.endpoint))))
    }
}

/// It trusts the system's certificates, and follows the proxy variables.
fn agent() -> Agent {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("hotloop/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::Never)
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_per_read(Some(PATIENCE))
        .build()
        .into()
}
