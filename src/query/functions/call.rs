//! One call of a function on a batch: reading its arguments by row, and building its result.
//!
//! A NULL travels as an error does, so `?` on an argument makes the row's result NULL.

use std::sync::Arc;

use arrow::{
    array::{
        Array, ArrayAccessor, ArrayRef, AsArray, BooleanBuilder, ListBuilder, NullBufferBuilder, PrimitiveBuilder,
        StringArray, StringBuilder,
    },
    buffer::OffsetBuffer,
    datatypes::{ArrowPrimitiveType, DataType, FieldRef, Int64Type},
};
use datafusion::logical_expr::ColumnarValue;
use freshet_api::types;

/// Why a row has no value.
pub enum Lack {
    Null,
    Failure(String),
}

pub type Cell<T> = Result<T, Lack>;

impl From<String> for Lack {
    fn from(why: String) -> Self {
        Self::Failure(why)
    }
}

pub fn nullable<T>(cell: Cell<T>) -> Result<Option<T>, String> {
    match cell {
        Ok(value) => Ok(Some(value)),
        Err(Lack::Null) => Ok(None),
        Err(Lack::Failure(why)) => Err(why),
    }
}

pub struct Argument {
    /// A constant is not repeated for each row.
    pub values: ArrayRef,
    is_constant: bool,
}

impl Argument {
    pub fn place_of(&self, row: usize) -> usize {
        if self.is_constant { 0 } else { row }
    }

    fn read<A: ArrayAccessor>(&self, values: A, row: usize) -> Cell<A::Item> {
        let place = self.place_of(row);
        if values.is_null(place) { Err(Lack::Null) } else { Ok(values.value(place)) }
    }
}

pub struct Call {
    pub arguments: Vec<Argument>,
    pub rows: usize,
    result: FieldRef,
}

impl Call {
    pub fn new(arguments: Vec<ColumnarValue>, rows: usize, result: FieldRef) -> datafusion::common::Result<Self> {
        let argument = |value: ColumnarValue| {
            let is_constant = matches!(value, ColumnarValue::Scalar(_));
            value.into_array(1).map(|values| Argument { values, is_constant })
        };
        Ok(Self { arguments: arguments.into_iter().map(argument).collect::<Result<_, _>>()?, rows, result })
    }

    pub fn type_of(&self, index: usize) -> &DataType {
        self.arguments[index].values.data_type()
    }

    pub fn result_type(&self) -> &DataType {
        self.result.data_type()
    }

    // An argument that is left out, or that has another type in this form, reads as its default or as NULL.

    pub fn text<'a>(&'a self, index: usize) -> impl Fn(usize) -> Cell<&'a str> {
        self.reader(index, |values| values.as_string_opt::<i32>(), None)
    }

    pub fn text_or<'a>(&'a self, index: usize, default: &'a str) -> impl Fn(usize) -> Cell<&'a str> {
        self.reader(index, |values| values.as_string_opt::<i32>(), Some(default))
    }

    pub fn bytes<'a>(&'a self, index: usize) -> impl Fn(usize) -> Cell<&'a [u8]> {
        self.reader(index, |values| values.as_binary_opt::<i32>(), None)
    }

    pub fn boolean(&self, index: usize) -> impl Fn(usize) -> Cell<bool> {
        self.reader(index, |values| values.as_boolean_opt(), None)
    }

    pub fn boolean_or(&self, index: usize, default: bool) -> impl Fn(usize) -> Cell<bool> {
        self.reader(index, |values| values.as_boolean_opt(), Some(default))
    }

    pub fn integer(&self, index: usize) -> impl Fn(usize) -> Cell<i64> {
        self.primitive::<Int64Type>(index)
    }

    pub fn integer_or(&self, index: usize, default: i64) -> impl Fn(usize) -> Cell<i64> {
        self.reader(index, |values| values.as_primitive_opt::<Int64Type>(), Some(default))
    }

    pub fn primitive<T: ArrowPrimitiveType>(&self, index: usize) -> impl Fn(usize) -> Cell<T::Native> {
        self.reader(index, |values| values.as_primitive_opt::<T>(), None)
    }

    fn reader<'a, A: ArrayAccessor<Item: Copy> + Copy>(
        &'a self,
        index: usize,
        downcast: fn(&'a ArrayRef) -> Option<A>,
        default: Option<A::Item>,
    ) -> impl Fn(usize) -> Cell<A::Item> {
        let given = self.arguments.get(index).and_then(|argument| Some((argument, downcast(&argument.values)?)));
        move |row| match given {
            Some((argument, values)) => argument.read(values, row),
            None => default.ok_or(Lack::Null),
        }
    }

    pub fn give<T: ArrowPrimitiveType>(
        &self,
        mut value: impl FnMut(usize) -> Cell<T::Native>,
    ) -> Result<ArrayRef, String> {
        let mut values = PrimitiveBuilder::<T>::with_capacity(self.rows).with_data_type(self.result_type().clone());
        for row in 0..self.rows {
            values.append_option(nullable(value(row))?);
        }
        Ok(Arc::new(values.finish()))
    }

    pub fn give_booleans(&self, mut value: impl FnMut(usize) -> Cell<bool>) -> Result<ArrayRef, String> {
        let mut values = BooleanBuilder::with_capacity(self.rows);
        for row in 0..self.rows {
            values.append_option(nullable(value(row))?);
        }
        Ok(Arc::new(values.finish()))
    }

    /// `append` adds a row's text to that of the rows before.
    pub fn write_texts(&self, mut append: impl FnMut(usize, &mut String) -> Cell<()>) -> Result<ArrayRef, String> {
        let (mut all, mut nulls) = (String::with_capacity(self.rows * 16), NullBufferBuilder::new(self.rows));
        let mut ends = Vec::with_capacity(self.rows + 1);
        ends.push(0);
        for row in 0..self.rows {
            let start = all.len();
            let is_valid = nullable(append(row, &mut all))?.is_some();
            if !is_valid {
                all.truncate(start);
            }
            nulls.append(is_valid);
            ends.push(i32::try_from(all.len()).map_err(|_| too_long())?);
        }
        let texts = StringArray::try_new(OffsetBuffer::new(ends.into()), all.into_bytes().into(), nulls.finish());
        Ok(Arc::new(texts.map_err(|cause| cause.to_string())?))
    }

    pub fn give_texts<T: AsRef<str>>(&self, mut value: impl FnMut(usize) -> Cell<T>) -> Result<ArrayRef, String> {
        self.write_texts(|row, out| value(row).map(|text| out.push_str(text.as_ref())))
    }

    /// `append` must not find that a row is NULL once it has added elements.
    pub fn write_text_arrays(
        &self,
        mut append: impl FnMut(usize, &mut StringBuilder) -> Cell<()>,
    ) -> Result<ArrayRef, String> {
        let mut arrays = ListBuilder::new(StringBuilder::new()).with_field(types::nullable("element", DataType::Utf8));
        for row in 0..self.rows {
            let is_valid = nullable(append(row, arrays.values()))?.is_some();
            arrays.append(is_valid);
        }
        Ok(Arc::new(arrays.finish()))
    }
}

/// Arrow's builder would panic where its offsets overflow.
pub fn append_text(texts: &mut StringBuilder, text: Option<&str>) -> Cell<()> {
    i32::try_from(texts.values_slice().len() + text.map_or(0, str::len)).map_err(|_| too_long())?;
    texts.append_option(text);
    Ok(())
}

pub fn too_long() -> String {
    "the results of one batch exceed 2 GiB".into()
}
