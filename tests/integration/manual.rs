//! The manual is true: its examples run, its links lead somewhere, and its options are those of the code.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use regex::{Captures, Regex};

use crate::{daemon::harness::Daemon, support::*};

const FENCE: &str = "\n```";

struct Page {
    path: PathBuf,
    text: String,
}

impl Page {
    fn read(path: PathBuf) -> Self {
        Self { text: fs::read_to_string(&path).unwrap(), path }
    }

    fn all() -> Vec<Self> {
        let folders = ["docs", "docs/connectors"].map(|folder| fs::read_dir(repository().join(folder)).unwrap());
        let files = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
        let pages = files.filter(|path| path.extension().is_some_and(|end| end == "md"));
        pages.chain([repository().join("README.md")]).map(Self::read).collect()
    }

    /// Each block's content, behind the words after its fence.
    fn blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text.split(FENCE).skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
    }

    fn blocks_of(&self, kind: &str) -> Vec<&str> {
        self.blocks().filter(|(own, _)| *own == kind).map(|(_, content)| content).collect()
    }

    fn prose(&self) -> String {
        self.text.split(FENCE).step_by(2).collect()
    }

    /// As GitHub makes them.
    fn anchors(&self) -> Vec<String> {
        let anchor = |heading: &str| {
            let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
        };
        self.prose().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
    }
}

fn shell(project: &Project, script: &str) -> Outcome {
    let mut command = Command::new("sh");
    command.arg("-ec").arg(format!("freshet() {{ \"$BINARY\" \"$@\"; }}\n{script}\n"));
    command.env("BINARY", env!("CARGO_BIN_EXE_freshet")).env_remove("FRESHET_WAREHOUSE").env_remove("FRESHET_PASSWORD");
    Project::finish(command.current_dir(project.path("")).stdin(Stdio::null()))
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    let (project, page) = (Project::new(), Page::read(repository().join("docs/tutorial.md")));
    let (mut blocks, mut daemon) = (page.blocks().peekable(), None::<Daemon>);
    while let Some((kind, script)) = blocks.next() {
        assert_eq!(kind, "sh", "{script}");
        if script == "freshet serve" {
            let mut serve = project.command(&["serve", "--pg-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]);
            daemon = Some(project.serve_by(serve.env_remove("FRESHET_PASSWORD")));
            continue;
        }
        let parts: Vec<_> = script.split("postgres://127.0.0.1:5480").collect();
        assert!(parts.iter().all(|part| !part.contains("://") && !part.contains("serve")), "{script}");
        let outcome = shell(&project, &parts.join(&daemon.as_ref().map(Daemon::url).unwrap_or_default()));
        let shown = blocks.next_if(|(kind, _)| *kind == "text").map_or("", |(_, text)| text);
        assert_eq!((outcome.code, outcome.out.trim_end()), (Some(0), shown), "{script}\n{}", outcome.err);
    }
    daemon.unwrap().live.stop();
}

#[test]
fn the_examples_that_need_no_server_run() {
    let address = Regex::new("://|servers|hostname|instance").unwrap();
    for page in Page::all() {
        let (examples, name) = (page.blocks_of("sql"), page.path.display());
        if examples.is_empty() {
            continue;
        }
        let (project, script) = (Project::new(), examples.join("\n"));
        assert!(!address.is_match(&script), "{name}: mark an example that needs a server as `sql server`");
        project.write("page.sql", script);
        let outcome = shell(&project, "freshet init .; freshet run --once quickstart.sql clicks.sql page.sql");
        assert_eq!(outcome.code, Some(0), "{name}: {}", outcome.err);
    }
}

/// A daemon reads a file up to its first one-time change, and then refuses it without running any of it.
#[test]
fn the_examples_that_need_a_server_parse() {
    let (project, pages, value) = (Project::new(), Page::all(), Regex::new("= '[^']*'").unwrap());
    let examples: Vec<_> = pages.iter().flat_map(|page| page.blocks_of("sql server")).collect();
    for (number, example) in examples.iter().enumerate() {
        // Without their values, they have no address to reach.
        let example = value.replace_all(example, "= ''");
        project.pipeline_file(&number.to_string(), &format!("{example}\nTRUNCATE TABLE t;"));
    }
    let daemon = project.serve();
    let files = daemon.list("files");
    assert!(!examples.is_empty() && files.as_array().unwrap().len() == examples.len(), "{files}");
    for file in files.as_array().unwrap() {
        assert_mentions(&file.to_string(), &["TRUNCATE is a one-time change"]);
    }
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^)#]*)#?([^)]*)\)").unwrap();
    for page in Page::all() {
        for found in link.captures_iter(&page.prose()).filter(|found| !found[1].contains("://")) {
            let (whole, [file, anchor]) = found.extract();
            let path = if file.is_empty() { page.path.clone() } else { page.path.parent().unwrap().join(file) };
            let leads =
                path.exists() && (anchor.is_empty() || Page::read(path).anchors().iter().any(|own| own == anchor));
            assert!(leads, "{}: {whole}", page.path.display());
        }
    }
}

#[test]
fn each_section_of_options_is_current_on_one_page() {
    let reference = Project::new().call(&["options"]).out;
    let sections: BTreeMap<_, _> =
        reference.split("\n## ").skip(1).map(|own| own.split_once("\n\n").unwrap()).collect();
    let (marked, mut placed) = (Regex::new(r"<!-- options: (.+) -->\n(?s:.*?)<!-- end -->").unwrap(), Vec::new());
    for page in Page::all() {
        let current = marked.replace_all(&page.text, |found: &Captures<'_>| {
            let title = &found[1];
            placed.push(title.to_owned());
            format!("<!-- options: {title} -->\n\n{}\n<!-- end -->", sections.get(title).expect(title))
        });
        if current != page.text {
            let cure = "FRESHET_WRITE_OPTIONS=1 cargo test --workspace manual::each_section";
            assert!(std::env::var_os("FRESHET_WRITE_OPTIONS").is_some(), "{}: run {cure}", page.path.display());
            fs::write(&page.path, current.as_bytes()).unwrap();
        }
    }
    placed.sort();
    assert_eq!(placed, sections.into_keys().collect::<Vec<_>>());
}
