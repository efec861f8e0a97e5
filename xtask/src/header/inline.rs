//! Rewrites one function's PTX as the template of an `asm` statement.
//!
//! The statement's operands are, in order: the words of the result; if there is an out-parameter, its value and
//! whether it was written; the words of each argument; and, if the function uses them, the address of the scratch words
//! and whether a warpgroup calls.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::module::{Function, in_word, words};

/// Marks the one store through an out-parameter.
pub const OUT_MARK: &str = "/* peal.out */";

/// Marks the place at which a function hands over to the one that it names, unless a register says that it is done.
pub const CONTINUE_MARK: &str = "/* peal.continue_as ";
/// The result with which a statement says that it has reached that mark.
pub const CONTINUE: &str = "0xffffffff";
/// Marks the load of a 0 that stands for whether a warpgroup calls.
const WARPGROUP_MARK: &str = "/* peal.is_warpgroup */ mov.u32 ";
/// What begins a comment that holds PTX for a later GPU or toolkit, and the macro that keeps it only for those.
const LATER_MARKS: [(&str, &str); 2] = [("/* peal.sm_90 ", "PEAL_ON_SM_90_"), ("/* peal.ptx_86 ", "PEAL_ON_PTX_86_")];

/// The name, without a level, of the function to which this one hands over, if it does.
pub fn continues_as<'a>(function: &Function<'a>) -> Option<&'a str> {
    function.body.iter().find_map(|line| Some(handover(line)?.0))
}

/// The function and the register that this line names, if it is that mark.
fn handover(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix(CONTINUE_MARK)?.strip_suffix(" */")?.split_once(" unless ")
}

/// The register that this line sets to the address of the device crate's shared memory, if it does that.
///
/// A statement can name no variable outside itself, and one that it declared would be another in each copy that a
/// compiler makes of it. So C++ declares the memory, and its address is an operand.
pub fn scratch_register(line: &str) -> Option<&str> {
    line.strip_prefix("mov.u32 ")?.strip_suffix(", peal_scratch;")
}

/// Lines of the template are filled up to about this many characters.
const LINE: usize = 200;

/// How a value is passed.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Shape {
    Bits32,
    Bits64,
    /// A structure, as so many 64-bit words.
    Words(usize),
}

impl Shape {
    /// The shape that a `.param` declares.
    pub fn of(declaration: &str) -> Result<Self> {
        match words(declaration).collect::<Vec<_>>()[..] {
            ["param", "b32", _] => Ok(Self::Bits32),
            ["param", "b64", _] => Ok(Self::Bits64),
            ["param", "align", "8", "b8", _, bytes] => Ok(Self::Words(bytes.parse::<usize>()? / 8)),
            _ => bail!("`{declaration}` is not an integer, a pointer or a structure of 64-bit words"),
        }
    }

    pub fn word_bits(self) -> usize {
        if self == Self::Bits32 { 32 } else { 64 }
    }

    pub fn words(self) -> usize {
        if let Self::Words(count) = self { count } else { 1 }
    }
}

/// A function's body as a template, and the shapes of its operands.
pub struct Template {
    pub text: String,
    pub result: Option<Shape>,
    pub arguments: Vec<Shape>,
    pub uses_scratch: bool,
    pub asks_for_level: bool,
}

struct Translator<'a> {
    function: &'a Function<'a>,
    result: Option<Shape>,
    /// Each argument's shape and first operand.
    arguments: Vec<(Shape, usize)>,
    /// The out-parameter's index, and the registers that hold it.
    out: Option<(usize, HashSet<&'a str>)>,
    scratch_operand: usize,
    level_operand: usize,
    labels: HashMap<&'a str, usize>,
}

/// Translates `function`. If argument `out` is an out-parameter, its operand is only whether it is not null.
pub fn translate(function: &Function, out: Option<usize>) -> Result<Template> {
    let result = function.result.map(Shape::of).transpose()?;
    let shapes = function.parameters.iter().map(|declaration| Shape::of(declaration)).collect::<Result<Vec<_>>>()?;

    // The outputs have registers of their own until the end, so that none is written before every input is read.
    let mut outputs: Vec<_> = result
        .iter()
        .flat_map(|shape| (0..shape.words()).map(|word| (format!("_v{word}"), shape.word_bits())))
        .collect();
    if out.is_some() {
        outputs.extend([("_out".to_owned(), 64), ("_wrote".to_owned(), 32)]);
    }
    let mut next = outputs.len();
    let arguments = shapes.iter().map(|shape| {
        next += shape.words();
        (*shape, next - shape.words())
    });
    let uses_scratch = function.body.iter().any(|line| scratch_register(line).is_some());
    let mut translator = Translator {
        function,
        result,
        arguments: arguments.collect(),
        out: out.map(|index| (index, copies_of_parameter(function, index))),
        scratch_operand: next,
        level_operand: next + usize::from(uses_scratch),
        labels: HashMap::new(),
    };

    let mut statements = vec!["{".to_owned()];
    statements.extend(outputs.iter().map(|(name, bits)| format!(".reg .b{bits} {name};")));
    statements.extend(out.map(|_| "mov.b64 _out,0;mov.b32 _wrote,0;".to_owned()));
    for line in function.body.strip_suffix(&["ret;"]).unwrap_or(&function.body) {
        statements.push(translator.line(line).with_context(|| format!("at `{line}`"))?);
    }
    statements.push("_end:".to_owned());
    statements.extend(outputs.iter().enumerate().map(|(index, (name, bits))| format!("mov.b{bits} %{index},{name};")));
    statements.push("}".to_owned());
    let asks_for_level = function.body.iter().any(|line| line.starts_with(WARPGROUP_MARK));
    Ok(Template { text: fill(&statements), result, arguments: shapes, uses_scratch, asks_for_level })
}

impl<'a> Translator<'a> {
    fn line(&mut self, line: &'a str) -> Result<String> {
        if let Some(store) = line.strip_prefix(OUT_MARK) {
            return self.store_out(store);
        }
        if let Some(register) = scratch_register(line) {
            return Ok(format!("mov.u32 {},%{};", self.rename(register)?, self.scratch_operand));
        }
        if let Some(register) = line.strip_prefix(WARPGROUP_MARK).and_then(|rest| rest.strip_suffix(", 0;")) {
            return Ok(format!("mov.u32 {},%{};", self.rename(register)?, self.level_operand));
        }
        if let Some((_, is_done)) = handover(line) {
            ensure!(self.result == Some(Shape::Bits32), "only a function that returns a status can hand over");
            let is_done = self.rename(is_done)?;
            return Ok(format!("{{.reg .pred _c;setp.ne.u32 _c,{is_done},0;selp.b32 _v0,0,{CONTINUE},_c;}}bra _end;"));
        }
        for (mark, keep) in LATER_MARKS {
            if let Some(ptx) = line.strip_prefix(mark).and_then(|rest| rest.strip_suffix(" */")) {
                // ptxas refuses a later instruction even where it cannot be reached, so the preprocessor drops it.
                return Ok(format!(r#")ptx" {keep}("{}") R"ptx("#, self.rename(ptx)?));
            }
        }
        if let Some((_, copies)) = &self.out {
            let harmless = ["setp.", "mov.b64 ", "ld.param."].iter().any(|opcode| line.starts_with(opcode));
            ensure!(
                harmless || !words(line).any(|word| copies.contains(word)),
                "an out-parameter may only be tested for null and stored through `{OUT_MARK}`"
            );
        }
        ensure!(!line.contains(OUT_MARK), "`{OUT_MARK}` must begin its line");
        let Some(access) = Access::parse(line) else { return self.rename(line) };
        if let Some(index) = self.parameter_index(access.variable) {
            ensure!(access.load, "an argument cannot be written in place");
            access.elements().map(|(offset, register)| self.load(index, &access, offset, register)).collect()
        } else if access.variable == "func_retval0" {
            access.elements().map(|(offset, value)| self.store_result(access.bits, offset, value)).collect()
        } else {
            self.rename(line)
        }
    }

    fn parameter_index(&self, variable: &str) -> Option<usize> {
        variable.strip_prefix(self.function.name)?.strip_prefix("_param_")?.parse().ok()
    }

    fn load(&mut self, index: usize, access: &Access, offset: usize, register: &'a str) -> Result<String> {
        if register == "_" {
            return Ok(String::new());
        }
        let (shape, first) = *self.arguments.get(index).context("there is no such argument")?;
        let (word_bits, bits, sign) = (shape.word_bits(), access.bits, if access.signed { 's' } else { 'u' });
        let (word, shift) = (offset / word_bits, offset % word_bits);
        ensure!(word < shape.words() && shift + bits <= word_bits, "the load leaves its word");
        let (operand, target) = (first + word, self.rename(register)?);
        let (_, target_bits) = register_class(register).context("the target is not an integer register")?;
        Ok(if bits == word_bits && bits == target_bits {
            format!("mov.b{bits} {target},%{operand};")
        } else {
            format!(
                "{{.reg .b{word_bits} _t;shr.u{word_bits} _t,%{operand},{shift};\
                 cvt.{sign}{target_bits}.{sign}{bits} {target},_t;}}"
            )
        })
    }

    fn store_result(&mut self, bits: usize, offset: usize, value: &'a str) -> Result<String> {
        let shape = self.result.context("the function returns nothing")?;
        ensure!(bits == shape.word_bits(), "a result must be stored in whole words; give a structure 64-bit fields");
        let wider = register_class(value).map(|(_, width)| width).filter(|width| *width > bits);
        let opcode = wider.map_or(format!("mov.b{bits}"), |width| format!("cvt.u{bits}.u{width}"));
        Ok(format!("{opcode} _v{},{};", offset / bits, self.rename(value)?))
    }

    fn store_out(&mut self, store: &'a str) -> Result<String> {
        let (_, copies) = self.out.as_ref().context("the function has no out-parameter")?;
        let operands = store.strip_prefix(" st.u64 [").and_then(|rest| rest.strip_suffix(';')?.split_once("], "));
        let (address, value) = operands.context("expected `st.u64 [ADDRESS], VALUE;`")?;
        ensure!(copies.contains(address), "the address is not the out-parameter");
        Ok(format!("mov.b64 _out,{};mov.b32 _wrote,1;", self.rename(value)?))
    }

    /// Gives registers and labels names of their own, as the caller's would be shadowed, and escapes other `%`s.
    fn rename(&mut self, mut line: &'a str) -> Result<String> {
        let mut text = String::new();
        while let Some(start) = line.find(in_word) {
            let (before, rest) = line.split_at(start);
            let (word, after) = rest.split_at(rest.find(|c| !in_word(c)).unwrap_or(rest.len()));
            ensure!(self.parameter_index(word).is_none(), "the address of an argument is taken");
            text += before;
            text += &if let Some((class, _)) = register_class(word) {
                format!("_{class}{}", word.trim_start_matches(|c: char| !c.is_ascii_digit()))
            } else if word.starts_with("$L") {
                let count = self.labels.len();
                format!("_L{}", self.labels.entry(word).or_insert(count))
            } else if word == "ret" {
                "bra _end".to_owned()
            } else {
                word.replace('%', "%%")
            };
            line = after;
        }
        Ok((text + line).replace(", ", ",").replace("bra _end.uni", "bra _end"))
    }
}

/// The new letter and the width of one of LLVM's registers.
fn register_class(word: &str) -> Option<(char, usize)> {
    match word.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "%p" => Some(('p', 1)),
        "%rs" => Some(('s', 16)),
        "%r" => Some(('r', 32)),
        "%rd" => Some(('d', 64)),
        "%rq" => Some(('q', 128)),
        _ => None,
    }
}

/// The registers that an argument is loaded or copied into.
fn copies_of_parameter<'a>(function: &Function<'a>, index: usize) -> HashSet<&'a str> {
    let parameter = format!("{}_param_{index}", function.name);
    let mut copies = HashSet::new();
    loop {
        let known = copies.len();
        for line in &function.body {
            if let ["ld", "param", _, target, source] | ["mov", "b64", target, source] =
                words(line).collect::<Vec<_>>()[..]
                && (source == parameter || copies.contains(source))
            {
                copies.insert(target);
            }
        }
        if copies.len() == known {
            return copies;
        }
    }
}

/// An `ld.param` or `st.param`, scalar or vector. Sizes and offsets are in bits.
struct Access<'a> {
    load: bool,
    signed: bool,
    bits: usize,
    variable: &'a str,
    offset: usize,
    values: &'a str,
}

impl<'a> Access<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (opcode, operands) = line.strip_suffix(';')?.split_once(' ')?;
        let load = opcode.starts_with("ld.param");
        (load || opcode.starts_with("st.param")).then_some(())?;
        let (before, rest) = operands.split_once('[')?;
        let (address, after) = rest.split_once(']')?;
        let (variable, offset) = address.split_once('+').unwrap_or((address, "0"));
        let (kind, bits) = opcode.rsplit('.').next()?.split_at_checked(1)?;
        let values = if load { before } else { after }.trim_matches([' ', ',', '{', '}']);
        let offset = offset.parse::<usize>().ok()? * 8;
        Some(Self { load, signed: kind == "s", bits: bits.parse().ok()?, variable, offset, values })
    }

    /// Each element's offset and register.
    fn elements(&self) -> impl Iterator<Item = (usize, &'a str)> {
        self.values.split(", ").enumerate().map(|(index, value)| (self.offset + index * self.bits, value))
    }
}

/// Joins statements into long lines.
fn fill(statements: &[String]) -> String {
    let mut text = String::new();
    let mut line_start = 0;
    for statement in statements {
        if text.len() - line_start + statement.len() > LINE {
            text.push('\n');
            line_start = text.len();
        } else if text.ends_with(|c| !matches!(c, ';' | ',' | '{' | '}')) {
            text.push(' ');
        }
        text += statement;
    }
    text
}
