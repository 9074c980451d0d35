//! A query's rows under the names and types of a table.

use arrow::{array::RecordBatch, datatypes::Fields};
use freshet_api::{
    Error, Result,
    types::{self, Zone, convert},
};

/// `rows` under the names of `columns`, with the types that they turned out to have.
pub fn relabel<'a>(rows: &RecordBatch, names: impl IntoIterator<Item = &'a String>) -> Result<RecordBatch> {
    let column = |(name, values): (&String, &arrow::array::ArrayRef)| types::nullable(name, values.data_type().clone());
    let columns = names.into_iter().zip(rows.columns()).map(column).collect();
    Ok(types::batch(&columns, rows.columns().to_vec(), rows.num_rows())?)
}

/// `rows` with exactly `columns`, by name.
pub fn conform(rows: &RecordBatch, columns: &Fields, zone: &Zone) -> Result<RecordBatch> {
    convert::batch(rows, columns, zone)
        .map_err(|why| Error::new(why).hint("nothing has changed; mend the value, or if it is to be rounded, CAST it"))
}

/// `rows` with exactly `columns`, by position. Further columns are left out.
pub fn as_stored(rows: &RecordBatch, columns: &Fields, zone: &Zone) -> Result<RecordBatch> {
    let own = rows.project(&(0..columns.len()).collect::<Vec<_>>())?;
    conform(&relabel(&own, columns.iter().map(|column| column.name()))?, columns, zone)
}
