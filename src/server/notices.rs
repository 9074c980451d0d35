//! What a statement logs, kept for the client that sent it.

use std::sync::Arc;

use parking_lot::Mutex;

const MOST_KEPT: usize = 1000;

tokio::task_local! {
    static CURRENT: Notices;
}

pub struct Notice {
    pub is_warning: bool,
    pub text: String,
}

#[derive(Clone, Default)]
pub struct Notices(Arc<Mutex<Vec<Notice>>>);

impl Notices {
    pub fn gather<Work: Future>(&self, work: Work) -> impl Future<Output = Work::Output> + use<Work> {
        CURRENT.scope(self.clone(), work)
    }

    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), work)
    }

    pub fn add(&self, is_warning: bool, text: &str) {
        let mut kept = self.0.lock();
        if kept.len() < MOST_KEPT && !kept.iter().any(|notice| is_warning && notice.text == text) {
            kept.push(Notice { is_warning, text: text.into() });
        }
    }

    pub fn take(&self) -> Vec<Notice> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Does nothing outside a client's statement.
pub fn forward(is_warning: bool, text: &str) {
    let _ = CURRENT.try_with(|notices| notices.add(is_warning, text));
}
