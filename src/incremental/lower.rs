//! From DataFusion's optimized plan to nodes. An error here is the reason why a query refreshes in full.

use std::{collections::HashMap, sync::Arc};

use arrow::datatypes::{DataType, Fields};
use datafusion::{
    common::{
        Column, DFSchema, NullEquality, ScalarValue,
        tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    },
    error::DataFusionError,
    logical_expr::{self, Expr, JoinType, LogicalPlan, TableScan, Volatility, expr_rewriter::unnormalize_col, lit},
};
use freshet_api::{Error, Result, types};

use super::{
    Join, Kind, Nature, Node, Rule, Scan, Step,
    plans::{self, column},
    source::source_number,
    standing::changing_call,
};
use crate::query::explain;

/// A node, and which of its columns stands for each column of the plan that it came from.
#[derive(Clone)]
pub(super) struct Lowered {
    pub node: Arc<Node>,
    pub names: Vec<String>,
}

#[derive(Default)]
pub(super) struct Lowering {
    count: usize,
    /// Those of the sources, for a pipeline's query.
    pub natures: Option<Vec<Nature>>,
    /// The stored nodes that expire together with another one, which holds the same groups. Both go by their ids.
    pub families: HashMap<usize, usize>,
    /// As in [`super::Standing`], where state can expire.
    pub tallies: Option<Vec<Arc<Node>>>,
}

/// Fails if the plan can give other rows from the same tables. Optimizing hides that, by folding `now()`.
pub fn check_repeatable(plan: &LogicalPlan) -> Result<()> {
    let mut changing = None;
    crate::query::each_expression(plan, |part| {
        if let Expr::ScalarFunction(call) = part {
            let volatility = call.func.signature().volatility;
            if volatility == Volatility::Volatile || (volatility == Volatility::Stable && call.args.is_empty()) {
                changing = Some(call.name().to_owned());
            }
        }
    })?;
    changing.map_or(Ok(()), |name| Err(Error::new(format!("`{name}()` gives another value each time"))))
}

pub fn lower(plan: &LogicalPlan) -> Result<Arc<Node>> {
    let mut lowering = Lowering::default();
    let Lowered { node, names } = lowering.plan(plan)?;
    Ok(lowering.renamed(node, &names)?.node)
}

pub(super) fn check_storable(data_type: &DataType) -> Result<()> {
    match data_type {
        DataType::Interval(_) | DataType::Duration(_) | DataType::Union(..) => {
            Err(Error::new("an interval cannot be kept as state"))
        }
        DataType::List(inner) | DataType::LargeList(inner) | DataType::Map(inner, _) => {
            check_storable(inner.data_type())
        }
        DataType::Struct(fields) => fields.iter().try_for_each(|field| check_storable(field.data_type())),
        _ => Ok(()),
    }
}

fn names_of(columns: &Fields) -> Vec<String> {
    columns.iter().map(|field| field.name().clone()).collect()
}

impl Lowering {
    pub fn standing(natures: Vec<Nature>, can_expire: bool) -> Self {
        Self { natures: Some(natures), tallies: can_expire.then(Vec::new), ..Self::default() }
    }

    pub fn number(&mut self) -> usize {
        self.count += 1;
        self.count
    }

    pub fn last_number(&self) -> usize {
        self.count
    }

    pub fn fresh(&mut self, like: &str) -> String {
        let start: String = like.chars().take_while(|c| c.is_alphanumeric() || *c == '_').take(24).collect();
        format!("{start}#{}", self.number())
    }

    fn fresh_columns(&mut self, schema: &DFSchema) -> Fields {
        let fields = schema.fields().iter();
        fields.map(|field| types::nullable(self.fresh(field.name()), field.data_type().clone())).collect()
    }

    pub fn node(&mut self, columns: Fields, kind: Kind) -> Arc<Node> {
        Arc::new(Node { id: self.number(), columns, kind })
    }

    fn whole(&mut self, columns: Fields, kind: Kind) -> Lowered {
        Lowered { names: names_of(&columns), node: self.node(columns, kind) }
    }

    pub fn step(&mut self, input: Arc<Node>, step: Step) -> Result<Arc<Node>> {
        if matches!(&step, Step::Project(values) if values.iter().cloned().eq(plans::each(&input.columns))) {
            return Ok(input);
        }
        let columns = plans::columns_of(&step.apply(plans::nothing(&input.columns)?)?);
        Ok(self.node(columns, Kind::Step(input, step)))
    }

    pub fn stored(&mut self, input: Arc<Node>, keys: &[String], rule: Rule) -> Result<Arc<Node>> {
        let columns = plans::columns_of(&rule.apply(plans::nothing(&input.columns)?, keys)?);
        columns.iter().try_for_each(|field| check_storable(field.data_type()))?;
        Ok(self.node(columns, Kind::Stored { input, keys: keys.to_vec(), rule }))
    }

    /// Just these values, as columns. One that is a column keeps its name.
    pub fn project(&mut self, input: Arc<Node>, values: Vec<Expr>) -> Result<Lowered> {
        let (mut names, mut projected) = (Vec::new(), Vec::new());
        for value in values {
            let like = value.qualified_name().1;
            let (name, value) = match value.unalias_nested().data {
                Expr::Column(Column { name, .. }) if names.contains(&name) => (name, None),
                Expr::Column(Column { name, .. }) => (name.clone(), Some(column(&name))),
                value => {
                    let name = self.fresh(&like);
                    (name.clone(), Some(value.alias(name)))
                }
            };
            names.push(name);
            projected.extend(value);
        }
        Ok(Lowered { node: self.step(input, Step::Project(projected))?, names })
    }

    /// The input with these values as further columns, and their names.
    pub fn extend(&mut self, input: Arc<Node>, values: Vec<Expr>) -> Result<Lowered> {
        let own = input.columns.len();
        let values = plans::each(&input.columns).chain(values).collect();
        let Lowered { node, mut names } = self.project(input, values)?;
        Ok(Lowered { node, names: names.split_off(own) })
    }

    /// These columns, each under a new name.
    pub fn renamed(&mut self, input: Arc<Node>, columns: &[String]) -> Result<Lowered> {
        let names: Vec<_> = columns.iter().map(|name| self.fresh(name)).collect();
        let values = plans::named(columns).zip(&names).map(|(value, name)| value.alias(name)).collect();
        Ok(Lowered { node: self.step(input, Step::Project(values))?, names })
    }

    /// An expression on `schema` as one on `input`, which is joined with each subquery that stands in it.
    fn value(&mut self, input: &mut Lowered, schema: &DFSchema, value: &Expr) -> Result<Expr> {
        let external = |error: Error| DataFusionError::External(error.into());
        let translated = value.clone().transform_down(|part| {
            let name = match &part {
                Expr::Column(wanted) => input.names[schema.index_of_column(wanted)?].clone(),
                Expr::ScalarSubquery(inner) => self.attach(input, &inner.subquery).map_err(external)?,
                Expr::Exists(_) | Expr::InSubquery(_) | Expr::OuterReferenceColumn(..) => {
                    return Err(external(Error::new("a subquery stands where it cannot become a join")));
                }
                _ => return Ok(Transformed::no(part)),
            };
            Ok(Transformed::new(column(&name), true, TreeNodeRecursion::Jump))
        });
        translated.map(|value| value.data).map_err(explain)
    }

    /// As [`Lowering::value`], where it has to be the same each time.
    pub fn steady_value(&mut self, input: &mut Lowered, schema: &DFSchema, value: &Expr) -> Result<Expr> {
        match changing_call(value) {
            Some(name) => {
                Err(Error::new(format!("`{name}()` gives another value each time, and stands outside a select list")))
            }
            None => self.value(input, schema, value),
        }
    }

    pub fn values(&mut self, input: &mut Lowered, schema: &DFSchema, values: &[Expr]) -> Result<Vec<Expr>> {
        values.iter().map(|value| self.steady_value(input, schema, value)).collect()
    }

    fn attach(&mut self, input: &mut Lowered, subquery: &LogicalPlan) -> Result<String> {
        if subquery.max_rows().is_none_or(|rows| rows > 1) {
            return Err(Error::new("a scalar subquery that is no aggregate could have several rows"));
        }
        let Lowered { node, mut names } = self.plan(subquery)?;
        input.node = self.join(Join::every_pair(&input.node, &node, JoinType::Left));
        Ok(names.swap_remove(0))
    }

    pub fn plan(&mut self, plan: &LogicalPlan) -> Result<Lowered> {
        match plan {
            LogicalPlan::TableScan(scan) if let Some(source) = source_number(scan.table_name.table()) => {
                self.scan(scan, source)
            }
            LogicalPlan::TableScan(_) | LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => {
                let has_subquery = |value: &Expr| value.exists(|part| Ok(matches!(part, Expr::ScalarSubquery(_))));
                if plan.expressions().iter().any(|value| has_subquery(value).unwrap_or(true)) {
                    return Err(Error::new("a subquery stands in VALUES"));
                }
                let columns = self.fresh_columns(plan.schema());
                Ok(self.whole(columns.clone(), Kind::Constant(plans::recast(plan.clone(), &columns)?)))
            }
            LogicalPlan::SubqueryAlias(alias) => self.plan(&alias.input),
            LogicalPlan::Subquery(inner) => self.plan(&inner.subquery),
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => self.plan(&sort.input),
            LogicalPlan::Projection(projection) => {
                let mut input = self.plan(&projection.input)?;
                let values =
                    projection.expr.iter().map(|value| self.value(&mut input, projection.input.schema(), value));
                let values = values.collect::<Result<Vec<_>>>()?;
                match values.iter().any(|value| changing_call(value).is_some()) {
                    true => self.project_once(input.node, values),
                    false => self.project(input.node, values),
                }
            }
            LogicalPlan::Filter(filter) => {
                let mut input = self.plan(&filter.input)?;
                let condition = self.steady_value(&mut input, filter.input.schema(), &filter.predicate)?;
                Ok(Lowered { node: self.filter(input.node, condition)?, ..input })
            }
            LogicalPlan::Union(union) => {
                let inputs = union.inputs.iter().map(|input| self.plan(input)).collect::<Result<Vec<_>>>()?;
                let inputs = inputs.into_iter().map(|input| (input.node, plans::named(&input.names).collect()));
                self.union(inputs.collect(), &union.schema)
            }
            LogicalPlan::Unnest(unnest) => self.unnest(unnest),
            LogicalPlan::Join(join) => self.plan_join(join),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Window(window) => self.window(window),
            LogicalPlan::Sort(_) | LogicalPlan::Limit(_) if self.natures.is_some() => self.limit(plan),
            LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => Err(Error::new("LIMIT and OFFSET depend on all rows")),
            LogicalPlan::RecursiveQuery(_) => Err(Error::new("the query is recursive")),
            other => Err(Error::new(format!("there is no rule for `{}`", other.display()))),
        }
    }

    fn scan(&mut self, scan: &TableScan, source: usize) -> Result<Lowered> {
        if scan.fetch.is_some() && self.natures.is_none() {
            return Err(Error::new("LIMIT and OFFSET depend on all rows"));
        }
        let is_plain =
            |filter: &&Expr| filter.exists(|part| Ok(matches!(part, Expr::ScalarSubquery(_)))).ok() == Some(false);
        let filters = scan.filters.iter().filter(is_plain).cloned().map(unnormalize_col).collect();
        let columns = self.fresh_columns(&scan.projected_schema);
        Ok(self.whole(columns, Kind::Scan(Scan { source, columns: scan.projected_schema.fields().clone(), filters })))
    }

    /// A filter right above a regrouping becomes part of it, so that a top-N stores only its N rows.
    fn filter(&mut self, node: Arc<Node>, condition: Expr) -> Result<Arc<Node>> {
        if let Some(best) = self.best(&node, &condition)? {
            return Ok(best);
        }
        match &node.kind {
            Kind::Stored { input, keys, rule: Rule::Regroup(steps) } => {
                let steps = steps.iter().cloned().chain([Step::Filter(condition)]).collect();
                self.regrouped(Arc::clone(input), keys, steps)
            }
            _ => self.step(node, Step::Filter(condition)),
        }
    }

    fn union(&mut self, inputs: Vec<(Arc<Node>, Vec<Expr>)>, schema: &DFSchema) -> Result<Lowered> {
        let (columns, mut nodes) = (self.fresh_columns(schema), Vec::new());
        for (input, values) in inputs {
            let own = plans::nothing(&input.columns)?;
            let typed = |(value, field): (Expr, &arrow::datatypes::FieldRef)| {
                let value = logical_expr::ExprSchemable::cast_to(value, field.data_type(), own.schema());
                value.map(|value| value.alias(field.name())).map_err(explain)
            };
            let values = values.into_iter().zip(&columns).map(typed).collect::<Result<_>>()?;
            nodes.push(self.step(input, Step::Project(values))?);
        }
        Ok(self.whole(columns, Kind::Union(nodes)))
    }

    fn unnest(&mut self, unnest: &logical_expr::Unnest) -> Result<Lowered> {
        let input = self.plan(&unnest.input)?;
        let (input, mut options) = (self.renamed(input.node, &input.names)?, unnest.options.clone());
        let name = |wanted: &Column| -> Result<String> {
            Ok(input.names[unnest.input.schema().index_of_column(wanted).map_err(explain)?].clone())
        };
        for recursion in &mut options.recursions {
            recursion.input_column = Column::new_unqualified(name(&recursion.input_column)?);
            recursion.output_column = Column::new_unqualified(self.fresh("element"));
        }
        let unnested = unnest.exec_columns.iter().map(name).collect::<Result<_>>()?;
        let node = self.step(input.node, Step::Unnest(unnested, options))?;
        Ok(Lowered { names: names_of(&node.columns), node })
    }

    pub fn join(&mut self, join: Join) -> Arc<Node> {
        let further = match join.kind {
            JoinType::Inner | JoinType::Left => join.right.columns.to_vec(),
            JoinType::LeftMark => vec![types::nullable(self.fresh("exists"), DataType::Boolean)],
            _ => Vec::new(),
        };
        self.node(join.left.columns.iter().cloned().chain(further).collect(), Kind::Join(join))
    }

    fn plan_join(&mut self, plan: &logical_expr::Join) -> Result<Lowered> {
        let (mut left, mut right) = (self.plan(&plan.left)?, self.plan(&plan.right)?);
        let (left_keys, right_keys): (Vec<_>, Vec<_>) = plan.on.iter().cloned().unzip();
        let left_keys = self.values(&mut left, plan.left.schema(), &left_keys)?;
        let right_keys = self.values(&mut right, plan.right.schema(), &right_keys)?;
        let mut both = Lowered { node: left.node, names: [&left.names[..], &right.names].concat() };
        let schema = plan.left.schema().join(plan.right.schema()).map_err(explain)?;
        let filter = plan.filter.as_ref().map(|filter| self.steady_value(&mut both, &schema, filter)).transpose()?;
        let (left_side, right_side) = (self.extend(both.node, left_keys)?, self.extend(right.node, right_keys)?);
        let on = left_side.names.into_iter().zip(right_side.names).collect();
        let (kind, nulls) = (plan.join_type, plan.null_equality);
        let join = Join { left: left_side.node, right: right_side.node, kind, on, filter, nulls };
        let (node, mut names) = match kind {
            _ if plan.null_aware => (self.not_in(join)?, left.names),
            JoinType::Inner => (self.join(join), both.names),
            JoinType::Left => (self.left_join(join)?, both.names),
            JoinType::Right => (self.left_join(join.swapped())?, both.names),
            JoinType::Full => return self.full_join(join, &both.names, &plan.schema),
            JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => (self.existence(join)?, left.names),
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => {
                (self.existence(join.swapped())?, right.names)
            }
        };
        if matches!(kind, JoinType::LeftMark | JoinType::RightMark) {
            names.extend(node.columns.last().map(|mark| mark.name().clone()));
        }
        Ok(Lowered { node, names })
    }

    /// Where only the keys matter, they are counted, so that the right side changes only when one comes or goes.
    fn existence(&mut self, mut join: Join) -> Result<Arc<Node>> {
        join.filter.take_if(|filter| *filter == lit(true));
        if join.filter.is_none() {
            let mut keys = Lowered { node: join.right, names: join.on.iter().map(|(_, key)| key.clone()).collect() };
            if keys.names.is_empty() {
                keys = self.project(keys.node, vec![lit(true)])?;
            }
            join.right = self.distinct(keys.node, keys.names)?;
        }
        Ok(self.join(join))
    }

    /// Where the keys alone say whether a left row has a match, their counts spare a change the other matches.
    fn left_join(&mut self, join: Join) -> Result<Arc<Node>> {
        let rows = self.join(join.clone());
        let has_groups = join.right.bottom_up().iter().any(|node| matches!(node.kind, Kind::Stored { .. }));
        let can_count = join.right.columns.iter().all(|field| check_storable(field.data_type()).is_ok());
        if join.filter.is_some() || join.on.is_empty() || has_groups || !can_count {
            return Ok(rows);
        }
        let null = |field: &arrow::datatypes::FieldRef| {
            Ok(lit(ScalarValue::try_from(field.data_type()).map_err(explain)?).alias(field.name()))
        };
        let padded = plans::each(&join.left.columns).map(Ok).chain(join.right.columns.iter().map(null));
        let padded = Step::Project(padded.collect::<Result<_>>()?);
        let matched = self.join(Join { kind: JoinType::Inner, ..join.clone() });
        let unmatched = self.existence(Join { kind: JoinType::LeftAnti, ..join })?;
        let both = Kind::Union(vec![matched, self.step(unmatched, padded)?]);
        let change = self.node(rows.columns.clone(), both);
        Ok(self.node(rows.columns.clone(), Kind::Twofold { rows, change }))
    }

    /// A left join, and the right rows that match nothing.
    fn full_join(&mut self, join: Join, names: &[String], schema: &DFSchema) -> Result<Lowered> {
        let padded = |name: &String| match join.left.columns.find(name) {
            Some((_, field)) => ScalarValue::try_from(field.data_type()).map(lit).map_err(explain),
            None => Ok(column(name)),
        };
        let padded = names.iter().map(padded).collect::<Result<_>>()?;
        let unmatched = self.join(Join { kind: JoinType::RightAnti, ..join.clone() }.swapped());
        let matched = self.join(Join { kind: JoinType::Left, ..join });
        self.union(vec![(matched, plans::named(names).collect()), (unmatched, padded)], schema)
    }

    /// `NOT IN` holds for every row while the subquery is empty, and for none while it has a NULL.
    fn not_in(&mut self, join: Join) -> Result<Arc<Node>> {
        let ([(value, candidate)], None, JoinType::LeftAnti) = (&join.on[..], &join.filter, join.kind) else {
            return Err(Error::new("NOT IN has further conditions"));
        };
        let (value, counts) = (column(value), self.counts(Arc::clone(&join.right), candidate)?);
        let (rows, values) = (column(&counts.names[0]), column(&counts.names[1]));
        let facts = self.project(counts.node, vec![rows.clone().eq(lit(0i64)), rows.eq(values)])?;
        let (is_empty, has_no_null) = (column(&facts.names[0]), column(&facts.names[1]));
        let unmatched = self.existence(Join { nulls: NullEquality::NullEqualsNothing, ..join })?;
        let filter = Some(is_empty.or(value.is_not_null().and(has_no_null)));
        Ok(self.join(Join { filter, ..Join::every_pair(&unmatched, &facts.node, JoinType::LeftSemi) }))
    }
}
