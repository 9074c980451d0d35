//! Patterns are compiled once for each thread, however many batches they meet.

use std::{
    any::{Any, TypeId},
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
};

/// A column of patterns may have any number of them.
const MOST_KEPT: usize = 64;

type Key = (TypeId, String);

thread_local! {
    static KEPT: RefCell<HashMap<Key, Rc<dyn Any>>> = RefCell::default();
}

pub trait Pattern: Any + Sized {
    fn compile(text: &str) -> Result<Self, String>;
}

/// One argument's pattern, which is looked up anew only when it differs from the row before, as it seldom does.
pub struct Compiled<'a, T>(Option<(&'a str, Rc<T>)>);

impl<'a, T: Pattern> Compiled<'a, T> {
    pub fn new() -> Self {
        Self(None)
    }

    #[inline]
    pub fn get(&mut self, text: &'a str) -> Result<&T, String> {
        self.0.take_if(|(last, _)| !std::ptr::eq(*last, text) && *last != text);
        match &mut self.0 {
            Some((_, pattern)) => Ok(pattern),
            empty => Ok(&empty.insert((text, look_up(text)?)).1),
        }
    }
}

fn look_up<T: Pattern>(text: &str) -> Result<Rc<T>, String> {
    let key = (TypeId::of::<T>(), text.to_owned());
    if let Some(pattern) = KEPT.with_borrow(|kept| Rc::clone(kept.get(&key)?).downcast().ok()) {
        return Ok(pattern);
    }
    let pattern = Rc::new(T::compile(text)?);
    KEPT.with_borrow_mut(|kept| {
        if kept.len() == MOST_KEPT {
            kept.clear();
        }
        kept.insert(key, Rc::clone(&pattern) as Rc<dyn Any>);
    });
    Ok(pattern)
}
