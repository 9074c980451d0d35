//! Forgets the groups that no change has touched for some time.

use std::collections::BTreeMap;

use arrow::datatypes::Fields;
use freshet_api::Result;
use futures::{StreamExt, TryStreamExt};

use super::{
    Kind, Node, Rule, Runner, Standing, State, plans,
    runs::Shelf,
    state::{Run, read},
    weights,
};
use crate::scan::{Keys, Lookup};

/// A stored node, and its keys.
type Member<'a> = (&'a Node, &'a [String]);

impl State {
    /// Drops what was last touched in the epoch `last` or before it.
    pub async fn expire(&mut self, plan: &Standing, last: u64, runner: &Runner) -> Result<()> {
        // They are built again from the rows that are left.
        plan.top.possible_indexes().iter().for_each(|index| self.files.forget(&index.copy));
        let mut families = BTreeMap::<usize, Vec<Member>>::new();
        for node in plan.top.bottom_up().into_iter().filter(|node| node.reads_growing_source(&plan.natures)) {
            match &node.kind {
                Kind::Stored { keys, rule: Rule::Once(_), .. } if keys.is_empty() => {
                    self.files.0.insert(node.id, self.split(node, last).1);
                }
                Kind::Stored { keys, .. } => {
                    families.entry(*plan.families.get(&node.id).unwrap_or(&node.id)).or_default().push((node, keys));
                }
                _ => {}
            }
        }
        for members in families.values() {
            self.expire_family(members, last, runner).await?;
        }
        self.has_expired = true;
        Ok(())
    }

    /// The runs up to the epoch `last`, and those after it.
    fn split(&self, node: &Node, last: u64) -> (Vec<Run>, Vec<Run>) {
        self.runs(node).iter().cloned().partition(|run| run.iter().all(|file| file.epoch <= last))
    }

    /// The keys of all members start with those of one group, which stays in all of them or in none.
    async fn expire_family(&mut self, members: &[Member<'_>], last: u64, runner: &Runner) -> Result<()> {
        let width = members.iter().map(|(_, keys)| keys.len()).min().unwrap_or_default();
        let group_of = |(node, keys): &Member| -> Fields {
            keys[..width].iter().filter_map(|key| Some(node.columns.find(key)?.1.clone())).collect()
        };
        let Some(first) = members.first().filter(|_| width > 0) else { return Ok(()) };
        let touched =
            members.iter().map(|member| read(&self.store, self.split(member.0, last).1.concat(), &group_of(member)));
        let touched = futures::stream::iter(touched.collect::<Vec<_>>()).flatten().boxed();
        let Some(touched) = Keys::of(&runner.collect(touched, &group_of(first)).await?, &first.1[..width])? else {
            return Ok(());
        };
        for (node, keys) in members {
            let ((old, new), columns) = (self.split(node, last), plans::with_weight(&node.columns));
            let lookup = Lookup::new(&touched.clone().renamed(keys[..width].to_vec()), &columns, runner.parallelism)?;
            let files = old.into_iter().flatten().map(|file| (file.path, file.size)).collect();
            let kept = lookup.in_files(&self.store, files).await?.map_ok(|found| found.rows).boxed();
            let kept = weights::side(&weights::net(runner.collect(kept, &columns).await?)?, 1)?;
            let mut kept = self.write_in_order(&Shelf::of(node, keys), weights::weigh(&kept, 1)?).await?;
            kept.iter_mut().flatten().for_each(|file| file.epoch = last);
            self.files.0.insert(node.id, kept.into_iter().chain(new).collect());
        }
        Ok(())
    }
}
