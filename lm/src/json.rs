//! A JSON object of settings, which names the key in each error and knows which keys were never asked for.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;

use hotloop::data::Lines;
use hotloop::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub struct Settings {
    /// What messages begin with.
    pub place: String,
    pub values: Map<String, Value>,
    asked: RefCell<HashSet<String>>,
}

/// The text of a small file, however it was saved.
pub fn read_text(path: &Path) -> Result<String> {
    Lines::open(path)?.collect()
}

impl Settings {
    pub fn new(place: String, values: Map<String, Value>) -> Settings {
        Settings { place, values, asked: RefCell::default() }
    }

    pub fn parse(place: String, text: &str) -> Result<Settings> {
        match serde_json::from_str(text) {
            Ok(values) => Ok(Settings::new(place, values)),
            Err(cause) => Err(error!(Data, "{place}: this is not a JSON object: {cause}")),
        }
    }

    pub fn read(path: &Path) -> Result<Settings> {
        Settings::parse(path.display().to_string(), &read_text(path)?)
    }

    /// A missing file has no settings.
    pub fn read_if_there(path: &Path) -> Result<Settings> {
        if path.exists() {
            Settings::read(path)
        } else {
            Ok(Settings::new(path.display().to_string(), Map::new()))
        }
    }

    /// The value at `key`, unless that is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.asked.borrow_mut().insert(key.to_owned());
        let value = self.values.get(key).unwrap_or(&Value::Null);
        serde_json::from_value(value.clone()).map_err(|cause| error!(Data, "{}: {key}: {cause}", self.place))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// For a setting that null turns off, where a missing key means `default`.
    pub fn nullable<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<Option<T>> {
        if self.values.contains_key(key) { self.get(key) } else { Ok(default) }
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| error!(Data, "{}: {key} is missing", self.place))
    }

    /// A number above 0, which must be there unless it has a `default`.
    pub fn positive<T: DeserializeOwned + Default + PartialOrd>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<T> {
        let value = default.map_or_else(|| self.required(key), |default| self.or(key, default))?;
        if value > T::default() { Ok(value) } else { Err(self.wrong(key, "it must be above 0")) }
    }

    /// One token id, a list of them, or none.
    pub fn ids(&self, key: &str) -> Result<Vec<u32>> {
        match self.values.get(key) {
            Some(Value::Array(_)) => self.required(key),
            _ => Ok(Vec::from_iter(self.get::<u32>(key)?)),
        }
    }

    /// The object at `key`, unless that is missing or null.
    pub fn object(&self, key: &str) -> Result<Option<Settings>> {
        Ok(self.get(key)?.map(|values| Settings::new(format!("{}: {key}", self.place), values)))
    }

    /// Whether `key` holds more than null, false or an empty value.
    pub fn is_set(&self, key: &str) -> bool {
        self.asked.borrow_mut().insert(key.to_owned());
        match self.values.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(entries)) => !entries.is_empty(),
            Some(_) => true,
        }
    }

    /// The keys that are set, and that nothing has asked for.
    pub fn unasked(&self) -> Vec<&str> {
        let keys = Vec::from_iter(self.values.keys().filter(|key| !self.asked.borrow().contains(*key)));
        keys.into_iter().map(String::as_str).filter(|key| self.is_set(key)).collect()
    }

    pub fn wrong(&self, key: &str, why: impl Display) -> Error {
        error!(Data, "{}: {key} is {}; {why}", self.place, self.shown(key))
    }

    /// The error for a setting that changes the arithmetic in a way that is not implemented.
    pub fn unsupported(&self, key: &str, advice: &str) -> Error {
        error!(
            Unavailable,
            "{}: {key} is {}, which Hotloop does not implement{advice}",
            self.place,
            self.shown(key)
        )
    }

    fn shown(&self, key: &str) -> String {
        let text = self.values.get(key).map_or("not given".to_owned(), Value::to_string);
        if text.len() > 80 { format!("{}...", &text[..text.floor_char_boundary(80)]) } else { text }
    }
}
