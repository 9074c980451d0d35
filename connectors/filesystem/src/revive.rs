//! Decodes a rejected record again, with the header and the folders of its file.

use freshet_api::{
    Error, Result,
    source::{ReadRequest, Rejected, Revived},
};
use freshet_formats::{Format, FormatKind, Framer, Spans};

use crate::{
    Settings,
    chunk::with_folder_values,
    listing::{SPLIT_PREFIX, folder_values},
    position::{FileState, Place},
};

pub fn record(settings: &Settings, request: &ReadRequest, record: &Rejected) -> Result<Revived> {
    let name =
        [", line ", ", row "].iter().find_map(|place| record.position.rsplit_once(place)).map_or("", |(name, _)| name);
    let mut format = settings.format_of(name)?;
    let framer = match format.kind {
        FormatKind::Csv => framer_of(request, name).ok_or_else(|| {
            Error::new(format!("`{name}` is gone, and with it the names of its columns"))
                .hint("delete its rejected rows")
        })?,
        _ => Framer::default(),
    };
    if format.kind == FormatKind::Parquet {
        // Its rows are kept as JSON.
        format = Format::new(FormatKind::Json, &Default::default())?;
    }
    let decoder = format.decoder(&request.declared_columns, &framer)?;
    let records = Spans::revive(&record.payload, request.max_record_size);
    let partition = folder_values(name, &record.table);
    Ok(Box::new(move |shape, wanted| {
        with_folder_values(&partition, wanted, |wanted| decoder.decode(shape, &records, wanted))
    }))
}

fn framer_of(request: &ReadRequest, name: &str) -> Option<Framer> {
    let positions = request.progress.iter().filter(|(split, _)| split.starts_with(SPLIT_PREFIX));
    match positions.filter_map(|(_, position)| FileState::read(position).ok()).find(|state| state.name == name)?.place {
        Place::Text(place) => Some(place.framer),
        Place::Parquet { .. } => None,
    }
}
