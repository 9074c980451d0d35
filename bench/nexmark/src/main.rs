//! `nexmark-events COUNT FILE..` deals Nexmark's first `COUNT` events out to the files in turn, as JSON lines in the
//! layout of Flink's Nexmark. The same arguments give the same bytes.

use std::error::Error;
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::{Auction, Bid, Event, Person};

const HOUR: u64 = 3_600_000;
const MINUTE: u64 = 60_000;
/// Shortly before an hour at which q14's answer changes.
const START: u64 = 7 * HOUR + 56 * MINUTE;

/// Milliseconds into January 2026, which lasts for billions of events.
struct Time(u64);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (hours, minutes, millis) = (self.0 / HOUR, self.0 % HOUR / MINUTE, self.0 % MINUTE);
        let (day, hour) = (1 + hours / 24, hours % 24);
        write!(f, "2026-01-{day:02} {hour:02}:{minutes:02}:{:02}.{:03}", millis / 1000, millis % 1000)
    }
}

/// The generator's strings hold nothing that JSON escapes.
fn write_event(out: &mut impl Write, event: Event) -> io::Result<()> {
    let time = Time(event.timestamp());
    match event {
        Event::Person(Person { id, name, email_address, credit_card, city, state, extra, .. }) => {
            write!(out, r#"{{"event_type":0,"person":{{"id":{id},"name":"{name}","emailAddress":"{email_address}","#)?;
            write!(out, r#""creditCard":"{credit_card}","city":"{city}","state":"{state}","dateTime":"{time}","#)?;
            writeln!(out, r#""extra":"{extra}"}},"auction":null,"bid":null}}"#)
        }
        Event::Auction(auction) => {
            let Auction { id, item_name, description, initial_bid, reserve, seller, category, extra, .. } = auction;
            let expires = Time(auction.expires);
            write!(out, r#"{{"event_type":1,"person":null,"auction":{{"id":{id},"itemName":"{item_name}","#)?;
            write!(out, r#""description":"{description}","initialBid":{initial_bid},"reserve":{reserve},"#)?;
            write!(out, r#""dateTime":"{time}","expires":"{expires}","seller":{seller},"category":{category},"#)?;
            writeln!(out, r#""extra":"{extra}"}},"bid":null}}"#)
        }
        Event::Bid(Bid { auction, bidder, price, channel, url, extra, .. }) => {
            write!(out, r#"{{"event_type":2,"person":null,"auction":null,"bid":{{"auction":{auction},"#)?;
            write!(out, r#""bidder":{bidder},"price":{price},"channel":"{channel}","url":"{url}","#)?;
            writeln!(out, r#""dateTime":"{time}","extra":"{extra}"}}}}"#)
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Some((count, paths @ [_, ..])) = arguments.split_first() else {
        return Err("usage: nexmark-events COUNT FILE..".into());
    };
    let mut files = paths.iter().map(|path| File::create(path).map(BufWriter::new)).collect::<io::Result<Vec<_>>>()?;

    let mut config = NexmarkConfig { base_time: START, ..NexmarkConfig::default() };
    // As in Flink's generator, or q3 would match nothing.
    config.us_states.iter_mut().for_each(|state| state.make_ascii_uppercase());

    for (number, event) in EventGenerator::new(config).take(count.parse()?).enumerate() {
        write_event(&mut files[number % paths.len()], event)?;
    }
    Ok(files.iter_mut().try_for_each(Write::flush)?)
}
