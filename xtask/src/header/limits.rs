//! What a function may not do if its body is to be pasted into someone else's kernel.

use anyhow::{Result, ensure};

use super::inline::{CONTINUE_MARK, scratch_register};
use super::module::{Function, Module, words};
use crate::ptx::{declares_memory, demangle};

/// How many of the source lines that lead up to a refused instruction are shown.
const SOURCE_LINES: usize = 4;

/// Fails with every reason why an exported function cannot go into the header.
pub fn check(module: &Module) -> Result<()> {
    let exported = module.functions.iter().filter(|function| function.exported);
    let report: String = exported.flat_map(|function| refusals(module, function)).collect();
    ensure!(report.is_empty(), "these functions cannot be inlined into CUDA C++:{report}");
    Ok(())
}

fn refusals(module: &Module, function: &Function) -> Vec<String> {
    let mut report = Vec::new();
    let mut sources: Vec<String> = Vec::new();
    let mut reported = Vec::new();
    for line in &function.body {
        if let Some(location) = line.strip_prefix(".loc ") {
            sources.extend(source_line(module, location));
            sources.dedup();
        } else if let Some(reason) = reason(module, line) {
            let recent = &sources[sources.len().saturating_sub(SOURCE_LINES)..];
            let key = (reason, recent.last().cloned(), (reason != STACK).then_some(line));
            if !reported.contains(&key) {
                reported.push(key);
                let after: String = recent.iter().rev().map(|source| format!("\n    after {source}")).collect();
                report.push(format!("\n`{}` {reason}:\n    {}{after}", function.name, demangle(line)));
            }
        }
    }
    report
}

const STACK: &str = "has a stack frame (an array indexed by a variable, or a local whose address escapes)";

fn reason(module: &Module, line: &str) -> Option<&'static str> {
    if line.contains(".local") || line.contains("%SP,") {
        return Some(STACK);
    }
    if declares_memory(line) {
        return Some("declares memory, which would be other memory in each copy that a compiler makes of it");
    }
    if scratch_register(line).is_some() || line.starts_with(CONTINUE_MARK) {
        return None;
    }
    if line.contains(".callprototype") {
        return Some("calls through a pointer");
    }
    words(line).find_map(|word| match module.function(word) {
        Some(_) if word.contains("panic") || word.contains("_fail") => {
            Some("can panic (indexing, slicing, division and `unwrap` all can)")
        }
        Some(_) => Some("calls a function that is not #[inline(always)]"),
        None if module.variables.contains(&word) => Some("uses a global (a static, a constant table or a string)"),
        None if matches!(word, "trap" | "exit") => Some("can end the kernel (by a panic, or code marked unreachable)"),
        None => None,
    })
}

/// `file:line` for the operands of a `.loc`, unless it is code that belongs to no line.
fn source_line(module: &Module, location: &str) -> Option<String> {
    let mut numbers = words(location);
    let (file, line) = (module.files.get(numbers.next()?)?, numbers.next()?);
    let file = file.rsplit('"').nth(1)?;
    (line != "0").then(|| format!("{file}:{line}"))
}
