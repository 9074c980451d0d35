//! What DataFusion needs to know of a function: its parameters, its type and its body.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use arrow::{
    array::ArrayRef,
    compute::can_cast_types,
    datatypes::{DataType, FieldRef, TimeUnit},
};
use datafusion::{
    common::{Result, exec_datafusion_err, internal_err, plan_datafusion_err},
    logical_expr::{ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility},
};
use freshet_api::types;

use super::call::Call;

#[derive(Clone, Copy, Debug)]
pub enum Parameter {
    Text,
    /// Whatever can be cast to text.
    Printable,
    /// Bytes, or the UTF-8 of text.
    Bytes,
    Boolean,
    Integer,
    /// An integer, or else a `DOUBLE`.
    Number,
    Decimal,
    /// A date, a timestamp, an instant, or text that spells one.
    Time,
    Any,
}

impl Parameter {
    fn takes(self, given: &DataType) -> Option<DataType> {
        use DataType::*;
        Some(match (self, given) {
            (_, Dictionary(_, values)) => return self.takes(values),
            (Self::Text | Self::Time, _) if given.is_string() || given.is_null() => Utf8,
            (Self::Printable, _) if can_cast_types(given, &Utf8) => Utf8,
            (Self::Bytes, _) if given.is_string() || given.is_binary() || given.is_null() => Binary,
            (Self::Boolean, Boolean | Null) => Boolean,
            (Self::Integer | Self::Number, _) if given.is_integer() || given.is_null() => Int64,
            (Self::Number, _) if given.is_numeric() => Float64,
            (Self::Time, Timestamp(_, zone)) => Timestamp(TimeUnit::Microsecond, zone.clone()),
            (Self::Time, Date32 | Date64) => Date32,
            (Self::Decimal, Decimal128(..)) | (Self::Any, _) => given.clone(),
            _ => return None,
        })
    }
}

/// Each list of parameters that a function can be called with. The first that fits is taken.
pub type Forms = &'static [&'static [Parameter]];

type Body = Box<dyn Fn(&Call) -> Result<ArrayRef, String> + Send + Sync>;

pub enum Returns {
    Always(DataType),
    Depending(fn(&ReturnFieldArgs) -> Result<DataType, String>),
}

impl Returns {
    pub const LIKE_FIRST: Self = Self::Depending(|call| Ok(call.arg_fields[0].data_type().clone()));
}

impl From<DataType> for Returns {
    fn from(data_type: DataType) -> Self {
        Self::Always(data_type)
    }
}

pub struct Function {
    name: &'static str,
    forms: Forms,
    clauses: &'static [Parameter],
    returns: Returns,
    signature: Signature,
    body: Body,
}

impl Function {
    pub fn new(
        name: &'static str,
        forms: Forms,
        returns: impl Into<Returns>,
        body: impl Fn(&Call) -> Result<ArrayRef, String> + Send + Sync + 'static,
    ) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self { name, forms, clauses: &[], returns: returns.into(), signature, body: Box::new(body) }
    }

    /// Lets these follow a form, any number of times. They stand for syntax such as `NULL ON ERROR`.
    pub fn with_clauses(self, clauses: &'static [Parameter]) -> Self {
        Self { clauses, ..self }
    }

    pub fn with_volatility(self, volatility: Volatility) -> Self {
        Self { signature: Signature::user_defined(volatility), ..self }
    }

    fn fit(&self, form: &[Parameter], given: &[DataType]) -> Option<Vec<DataType>> {
        given.len().checked_sub(form.len()).filter(|more| more.is_multiple_of(self.clauses.len()))?;
        form.iter().chain(self.clauses.iter().cycle()).zip(given).map(|(wanted, given)| wanted.takes(given)).collect()
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of `{}` comes from its arguments' fields", self.name)
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        // DataFusion does not ask whether an empty list of arguments fits.
        self.coerce_types(&call.arg_fields.iter().map(|field| field.data_type().clone()).collect::<Vec<_>>())?;
        let data_type = match &self.returns {
            Returns::Always(data_type) => data_type.clone(),
            Returns::Depending(decide) => decide(&call).map_err(|why| plan_datafusion_err!("{self:?}: {why}"))?,
        };
        Ok(types::nullable(self.name, data_type))
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        self.forms.iter().find_map(|form| self.fit(form, given)).ok_or_else(|| {
            let form = |form: &&[Parameter]| format!("{form:?}").to_lowercase().replace('[', "(").replace(']', ")");
            plan_datafusion_err!("it takes {}", self.forms.iter().map(form).collect::<Vec<_>>().join(" or "))
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let result = (self.body)(&Call::new(call.args, call.number_rows, Arc::clone(&call.return_field))?);
        result.map(ColumnarValue::Array).map_err(|why| exec_datafusion_err!("{self:?}: {why}"))
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.name.to_uppercase())
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
