//! Refuses a chain of operators that is too long to plan. The parser reads one in a loop, and all later steps recurse.

use std::ops::ControlFlow;

use sqlparser::{
    ast::{Expr, Query, SetExpr, Visit, Visitor},
    tokenizer::{Token, TokenWithSpan},
};

pub const LONGEST_CHAIN: usize = 10_000;

/// What each enclosing expression or query adds to the depth, and the sum of those.
#[derive(Default)]
struct Depth(Vec<usize>, usize);

impl Depth {
    fn enter(&mut self, levels: usize) -> ControlFlow<()> {
        self.0.push(levels);
        self.1 += levels;
        if self.1 > LONGEST_CHAIN { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn leave(&mut self) -> ControlFlow<()> {
        self.1 -= self.0.pop().unwrap_or_default();
        ControlFlow::Continue(())
    }
}

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.enter(1)
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.leave()
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let (mut pending, mut deepest) = (vec![(&*query.body, 0)], 0);
        while let Some((body, depth)) = pending.pop() {
            match body {
                SetExpr::SetOperation { left, right, .. } => pending.extend([(&**left, depth + 1), (right, depth + 1)]),
                SetExpr::Select(select) => {
                    deepest = deepest.max(depth + select.from.iter().map(|table| 1 + table.joins.len()).sum::<usize>());
                }
                _ => deepest = deepest.max(depth),
            }
        }
        self.enter(deepest)
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.leave()
    }
}

pub fn is_too_deep(parsed: &impl Visit) -> bool {
    parsed.visit(&mut Depth::default()).is_break()
}

/// No visitor sees into a type such as `INT[][]`.
pub fn has_too_many_brackets(tokens: &[TokenWithSpan]) -> bool {
    let follows = |pair: &&[TokenWithSpan]| pair[0].token == Token::RBracket && pair[1].token == Token::LBracket;
    tokens.windows(2).filter(follows).count() > LONGEST_CHAIN
}
