//! The C++ function around each `asm` statement.

use anyhow::{Context, Result, bail, ensure};

use super::declarations::Signature;
use super::inline::{CONTINUE, OUT_MARK, Shape, continues_as, translate};
use super::module::{Function, Module};

/// Defines the functions that `signatures` declare.
pub fn define_all(module: &Module, signatures: &[Signature]) -> Result<String> {
    let body = |signature: &Signature| module.function(&signature.symbol).context("a declared function has no PTX");
    let mut bodies =
        signatures.iter().map(|signature| Ok((body(signature)?, signature))).collect::<Result<Vec<_>>>()?;
    // A block's template has no declaration, so it must come before those that hand over to it.
    bodies.sort_by_key(|(function, _)| continues_as(function).is_some());
    bodies.into_iter().map(|(function, signature)| define(function, signature, signatures)).collect()
}

fn type_of(shape: Shape) -> String {
    match shape {
        Shape::Bits32 => "unsigned".into(),
        Shape::Bits64 => "unsigned long long".into(),
        Shape::Words(count) => format!("peal_detail::words<{count}>"),
    }
}

/// The template that serves a block and a warpgroup.
fn template_name(signature: &Signature) -> String {
    signature.symbol.replace("__", "_")
}

/// The declaration that stands before a function's `asm` statement.
pub fn head_of_body(signature: &Signature) -> String {
    match signature.as_warpgroup() {
        Some(_) => signature.text.replacen(&signature.name, &template_name(signature), 1),
        None => signature.text.clone(),
    }
}

/// The call by which `caller` hands over to the function `name` of its own level.
fn continuation(caller: &Signature, name: &str, all: &[Signature]) -> Result<String> {
    let (base, overload) = name.split_at(name.find("__").unwrap_or(name.len()));
    let symbol = format!("{base}{}{overload}", caller.level());
    let callee = all.iter().find(|callee| callee.symbol == symbol);
    let callee = callee.with_context(|| format!("`{symbol}` is not in the family of `{}`", caller.symbol))?;
    let argument = |(_, name): &(String, String)| match caller.arguments.iter().find(|(_, own)| own == name) {
        Some((c_type, _)) if c_type.ends_with("_view_t") => format!("{name}.handle"),
        Some(_) => name.clone(),
        None => "0".into(),
    };
    let arguments = callee.arguments.iter().map(argument).collect::<Vec<_>>().join(", ");
    Ok(match caller.as_warpgroup() {
        Some(_) => format!("peal_detail::{}<WARPGROUP>({arguments})", template_name(callee)),
        None => format!("{}({arguments})", callee.name),
    })
}

/// The argument that a marked store writes through, if the function has such a store.
pub fn out_parameter(function: &Function, signature: &Signature) -> Result<Option<usize>> {
    if !function.body.iter().any(|line| line.contains(OUT_MARK)) {
        return Ok(None);
    }
    let types = signature.arguments.iter().map(|(c_type, _)| c_type.as_str()).enumerate();
    match types.filter(|(_, c_type)| matches!(*c_type, "uint64_t *" | "void **")).collect::<Vec<_>>()[..] {
        [(index, _)] => Ok(Some(index)),
        _ => bail!("`{OUT_MARK}` needs an inlined function with exactly one `*mut u64` or `*mut *mut c_void`"),
    }
}

fn define(function: &Function, signature: &Signature, all: &[Signature]) -> Result<String> {
    let context = || format!("cannot inline `{}`", function.name);
    let out = out_parameter(function, signature).with_context(context)?;
    let template = translate(function, out).with_context(context)?;
    ensure!(template.arguments.len() == signature.arguments.len(), "{}: its PTX has other arguments", context());

    let (mut before, mut outputs, mut inputs, mut after) = (vec![], vec![], vec![], vec![]);
    if let Some(shape) = template.result {
        before.push(format!("{} result_;", type_of(shape)));
        match shape {
            Shape::Bits32 => outputs.push(r#""=r"(result_)"#.to_owned()),
            Shape::Bits64 => outputs.push(r#""=l"(result_)"#.to_owned()),
            Shape::Words(count) => outputs.extend((0..count).map(|word| format!(r#""=l"(result_.word[{word}])"#))),
        }
    }
    for (index, ((c_type, name), shape)) in signature.arguments.iter().zip(&template.arguments).enumerate() {
        ensure!(!matches!(c_type.as_str(), "float" | "double"), "{}: `{name}` is not an integer", context());
        if out == Some(index) {
            before.extend(["unsigned long long out_;".to_owned(), "unsigned wrote_;".to_owned()]);
            outputs.extend([r#""=l"(out_)"#, r#""=r"(wrote_)"#].map(str::to_owned));
            inputs.push(format!(r#""l"((unsigned long long)({name} != nullptr))"#));
            after.push(format!("if (wrote_) *{name} = ({})out_;", c_type[..c_type.len() - 1].trim()));
            continue;
        }
        match shape {
            Shape::Bits32 => inputs.push(format!(r#""r"((unsigned){name})"#)),
            Shape::Bits64 => inputs.push(format!(r#""l"((unsigned long long){name})"#)),
            Shape::Words(count) => {
                inputs.extend((0..*count).map(|word| format!(r#""l"(peal_detail::word({name}, {word}))"#)));
            }
        }
    }
    let warpgroup = signature.as_warpgroup();
    if template.uses_scratch {
        let words = if warpgroup.is_some() { "WARPGROUP ? 8 : 1" } else { "1" };
        inputs.push(format!(r#""r"(peal_detail::scratch<{words}>())"#));
    }
    if template.asks_for_level {
        inputs.push(r#""r"((unsigned)WARPGROUP)"#.to_owned());
    }
    if let Some(name) = continues_as(function) {
        // With the constant, the compiler can drop the caller's own test of the status from the likely path.
        after.push("if (__builtin_expect(result_ == 0, 1)) return PEAL_OK;".to_owned());
        after.push(format!("if (result_ == {CONTINUE}) return {};", continuation(signature, name, all)?));
    }
    after.extend(template.result.map(|shape| match shape {
        Shape::Words(_) => format!("return peal_detail::from_words<{}>(result_);", signature.returns),
        _ => format!("return ({})result_;", signature.returns),
    }));

    let (outputs, inputs) = (outputs.join(", "), inputs.join(", "));
    let assembly = format!(
        "asm volatile(R\"ptx({})ptx\"\n        : {outputs}\n        : {inputs}\n        : \"memory\");",
        template.text
    );
    let body: String = [before, vec![assembly], after].concat().iter().map(|line| format!("    {line}\n")).collect();
    let Some(warpgroup) = warpgroup else { return Ok(format!("\nPEAL_DEVICE {} {{\n{body}}}\n", signature.text)) };

    let name = template_name(signature);
    let head = head_of_body(signature);
    let arguments = signature.arguments.iter().map(|(_, name)| name.as_str()).collect::<Vec<_>>().join(", ");
    let levels = [(signature, false), (&warpgroup, true)].map(|(level, is_warpgroup)| {
        format!("PEAL_DEVICE {} {{\n    return peal_detail::{name}<{is_warpgroup}>({arguments});\n}}\n", level.text)
    });
    Ok(format!(
        "\nnamespace peal_detail {{\ntemplate <bool WARPGROUP> PEAL_DEVICE {head} {{\n{body}}}\n}}\n{}",
        levels.concat()
    ))
}
