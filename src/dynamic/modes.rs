//! Which mode a refresh may ask for.

use freshet_api::{Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Full,
    Incremental,
}

impl Mode {
    pub const CHOICES: [(&str, Self); 2] = [("full", Self::Full), ("incremental", Self::Incremental)];

    pub fn name(self) -> &'static str {
        if self == Self::Full { "full" } else { "incremental" }
    }

    /// The mode that a table or partition in this one has after a statement.
    pub fn after(self, asked: Option<Self>, overwrite: bool) -> Result<Self> {
        match (self, asked) {
            (Self::Incremental, Some(Self::Full)) if !overwrite => Err(Error::new(
                "it is in incremental mode, and a refresh in full mode would drop its state",
            )
            .hint(
                "write REFRESH OVERWRITE: without refresh_mode it recomputes once, and with it the mode becomes full",
            )),
            (Self::Full, Some(Self::Incremental)) => {
                Err(Error::new("it is in full mode, and keeps no incremental state")
                    .hint("first ALTER DYNAMIC TABLE .. SET (auto_refresh_mode = 'incremental')"))
            }
            _ => Ok(asked.unwrap_or(self)),
        }
    }
}
