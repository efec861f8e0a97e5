//! Keeps the manual true: its code compiles, its whole programs run, and its links and quoted messages exist.
//!
//! A block of `c` or `cuda` holds whole definitions, and one of `rust` a program or statements that may use `?`.
//! A block that is only a sketch is marked as `rust,ignore` is.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{SAME_FEATURES, debug_library};
use crate::process::Run;
use crate::tally::Tally;
use crate::tools;
use crate::workspace::{self, cargo};

/// The page whose tables begin each row with messages in backticks, in which `…` stands for a part that varies.
const MESSAGES: &str = "docs/troubleshooting.md";

struct Page {
    path: PathBuf,
    text: String,
}

/// A fenced block.
#[derive(Debug, PartialEq)]
struct Block<'a> {
    language: &'a str,
    line: usize,
    code: String,
}

pub fn check(tally: &mut Tally) -> Result<()> {
    let mut paths = workspace::files_in(&workspace::root().join("docs"), &["md"])?;
    paths.push(workspace::root().join("README.md"));
    let pages = paths.into_iter().map(|path| Ok(Page { text: workspace::read(&path)?, path }));
    let pages = pages.collect::<Result<Vec<_>>>()?;

    tally.check("the manual's links", pages.iter().try_for_each(links));
    tally.check("the manual's messages", messages());
    let builder = Builder::new()?;
    for page in &pages {
        for block in blocks(&page.text).iter().filter(|block| ["c", "cuda", "rust"].contains(&block.language)) {
            tally.check(&format!("the code at {}:{}", page.path.display(), block.line), builder.build(block));
        }
    }
    Ok(())
}

fn blocks(text: &str) -> Vec<Block<'_>> {
    let (mut lines, mut blocks) = (text.lines().zip(1..), Vec::new());
    while let Some((language, line)) = lines.find_map(|(text, line)| Some((text.strip_prefix("```")?, line))) {
        let code = lines.by_ref().take_while(|(text, _)| *text != "```").map(|(text, _)| format!("{text}\n")).collect();
        blocks.push(Block { language, line, code });
    }
    blocks
}

struct Builder {
    scratch: tempfile::TempDir,
    lib: PathBuf,
    rlib: String,
}

impl Builder {
    fn new() -> Result<Self> {
        let (scratch, lib) = (tempfile::tempdir()?, debug_library()?);
        let build = format!("build --quiet --lib --package peal-ffi {SAME_FEATURES} --message-format json");
        let messages = cargo(&build).read()?;
        let rlib = messages.split('"').find(|word| word.contains("/libpeal-") && word.ends_with(".rlib"));
        Ok(Self { scratch, lib, rlib: rlib.context("cargo named no library of the host core")?.to_owned() })
    }

    /// Runs it too, if it is a program for the host.
    fn build(&self, Block { language, code, .. }: &Block) -> Result<()> {
        let is_program = code.contains("int main(") || code.contains("fn main(");
        let source = self.scratch.path().join(match *language {
            "rust" => "block.rs",
            "c" => "block.c",
            _ => "block.cu",
        });
        let (mut compiler, text) = match *language {
            "rust" => self.rustc(code, is_program),
            "c" => {
                let mut cc = Command::new("cc");
                cc.args(["-std=c11", "-Wall", "-Wextra", "-Werror"]).args((!is_program).then_some("-c"));
                (cc, format!("#include <peal.h>\n{code}"))
            }
            _ => {
                let mut nvcc = tools::get("cuda")?.nvcc();
                nvcc.arg("--ptx");
                (nvcc, format!("#include <peal.h>\n{code}"))
            }
        };
        fs::write(&source, text)?;
        let output = self.scratch.path().join("block");
        compiler.arg(&source).arg("-o").arg(&output);
        if *language != "rust" {
            compiler.arg("-I").arg(workspace::root().join("include")).arg("-L").arg(&self.lib).arg("-lpeal");
        }
        compiler.read()?;
        if is_program && *language != "cuda" {
            Command::new(&output).env_clear().env("LD_LIBRARY_PATH", &self.lib).env("PEAL_DEVICE", "cpu").read()?;
        }
        Ok(())
    }

    fn rustc(&self, code: &str, is_program: bool) -> (Command, String) {
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--extern", &format!("peal={}", self.rlib), "-L"]).arg(self.lib.join("deps"));
        if is_program {
            return (rustc, code.to_owned());
        }
        rustc.arg("--emit=metadata");
        (rustc, format!("fn main() -> peal::Result<()> {{ {code} Ok(()) }}"))
    }
}

fn links(page: &Page) -> Result<()> {
    let targets = page.text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    for target in targets.filter(|target| !target.contains("://")) {
        let (file, anchor) = target.split_once('#').map_or((target, None), |(file, anchor)| (file, Some(anchor)));
        let file = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
        let exists = match anchor {
            None => file.exists(),
            Some(anchor) => has_heading(&file, anchor),
        };
        ensure!(exists, "{} links to {target}, which does not exist", page.path.display());
    }
    Ok(())
}

fn has_heading(file: &Path, anchor: &str) -> bool {
    let as_anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        words.replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    workspace::read(file).is_ok_and(|text| text.lines().any(|line| line.starts_with('#') && as_anchor(line) == anchor))
}

fn messages() -> Result<()> {
    let mut source = String::new();
    for folder in ["core/src", "ffi/src", "device-kernels/src"] {
        for file in workspace::files_in(&workspace::root().join(folder), &["rs"])? {
            // A string that is continued on the next line loses that line's indentation.
            source.extend(workspace::read(&file)?.split("\\\n").map(str::trim_start));
        }
    }
    let page = workspace::read(&workspace::root().join(MESSAGES))?;
    let cells = page.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let quoted: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    let mut gone = quoted.clone();
    gone.retain(|message| !message.split('…').all(|part| source.contains(part.trim())));
    ensure!(!quoted.is_empty() && gone.is_empty(), "{MESSAGES} quotes messages that peal does not give: {gone:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_have_their_language_and_line() {
        let found = blocks("text\n```c\nint a;\n```\n\n```\nplain\n```\n");
        let block = |language, line, code: &str| Block { language, line, code: code.into() };
        assert_eq!(found, [block("c", 2, "int a;\n"), block("", 6, "plain\n")]);
    }

    #[test]
    fn a_link_to_a_missing_file_or_heading_is_found() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("other.md"), "## When `tcp` is used\n").unwrap();
        let check = |text: &str| links(&Page { path: folder.path().join("page.md"), text: text.into() }).is_ok();
        assert!(check("[a](other.md) and [b](other.md#when-tcp-is-used)"));
        assert!(!check("[a](other.md#when)") && !check("[a](another.md)"));
    }
}
