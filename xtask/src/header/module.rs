//! Splits a PTX module, as `ptx::Product::build` leaves it, into its functions.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

/// A parsed module.
#[derive(Default)]
pub struct Module<'a> {
    pub functions: Vec<Function<'a>>,
    /// The names of its variables.
    pub variables: Vec<&'a str>,
    /// Source files by number, if it has line tables.
    pub files: HashMap<&'a str, &'a str>,
}

/// A `.func` with a body.
pub struct Function<'a> {
    pub name: &'a str,
    pub exported: bool,
    /// The `.param` declaration of its result.
    pub result: Option<&'a str>,
    /// The `.param` declarations of its arguments.
    pub parameters: Vec<&'a str>,
    pub body: Vec<&'a str>,
}

impl<'a> Module<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut module = Self::default();
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let directive = line.trim_start_matches(".visible ").trim_start_matches(".weak ");
            match directive.split_once(' ') {
                Some((".func", head)) => {
                    module.functions.extend(parse_function(head, line.starts_with(".visible"), &mut lines)?);
                }
                Some((".global" | ".const" | ".shared", declaration)) => {
                    let declarator = declaration.split(['[', '=', ';']).next().unwrap_or_default();
                    module.variables.extend(declarator.split_whitespace().last());
                }
                Some((".file", entry)) => module.files.extend(entry.split_once(' ')),
                Some((".entry", name)) => bail!("the kernel {name}) has no place among the header's functions"),
                _ => {}
            }
        }
        Ok(module)
    }

    pub fn function(&self, name: &str) -> Option<&Function<'a>> {
        self.functions.iter().find(|function| function.name == name)
    }
}

/// Reads the rest of a function whose first line ends in `head`. A prototype gives `None`.
fn parse_function<'a>(
    head: &'a str,
    exported: bool,
    lines: &mut impl Iterator<Item = &'a str>,
) -> Result<Option<Function<'a>>> {
    let (result, rest) = match head.strip_prefix('(').and_then(|head| head.split_once(") ")) {
        Some((result, rest)) => (Some(result), rest),
        None => (None, head),
    };
    let name = rest.split('(').next().unwrap_or_default();
    let mut next = || lines.next().with_context(|| format!("the PTX ends inside `{name}`"));
    let mut function = Function { name, exported, result, parameters: Vec::new(), body: Vec::new() };
    loop {
        match next()? {
            "{" => break,
            line if line.ends_with(';') => return Ok(None),
            line if line.starts_with(".param") => function.parameters.push(line.trim_end_matches(',')),
            _ => {}
        }
    }
    let mut depth = 1;
    loop {
        let line = next()?;
        depth += line.matches('{').count();
        depth = depth.saturating_sub(line.matches('}').count());
        if depth == 0 {
            return Ok(Some(function));
        }
        function.body.push(line);
    }
}

/// Whether a character can be part of a register, a label or a symbol.
pub fn in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%')
}

/// A line's registers, labels, symbols, numbers, and the parts of its opcodes.
pub fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c| !in_word(c)).filter(|word| !word.is_empty())
}
