//! A server that only one test uses, so that it may be harmed.

use std::{collections::HashMap, path::PathBuf, process::Command};

use crate::support::repository;

pub struct Private(tempfile::TempDir, &'static str);

impl Private {
    pub fn start(service: &'static str) -> Self {
        let private = Self(tempfile::tempdir().unwrap(), service);
        private.call("start");
        private
    }

    fn call(&self, action: &str) -> String {
        let mut command = Command::new(repository().join("scripts/services"));
        let output = command.args([action, self.1]).env("FRESHET_SERVICES_DIR", self.0.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn folder(&self) -> PathBuf {
        self.0.path().join(self.1)
    }

    pub fn variables(&self) -> HashMap<String, String> {
        let exports = self.call("env");
        let pairs = exports.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    pub fn restart(&self) {
        self.call("restart");
    }

    pub fn crash(&self) {
        self.call("crash");
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.folder().join("log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("the log of {} ends with:\n{}", self.1, lines[lines.len().saturating_sub(10)..].join("\n"));
        }
        self.call("stop");
    }
}
