//! The C++ function around each `asm` statement.

use anyhow::{Context, Result, bail, ensure};

use super::declarations::Signature;
use super::inline::{OUT_MARK, Shape, translate};
use super::module::{Function, Module};

/// Defines the functions that `signatures` declare.
pub fn define_all(module: &Module, signatures: &[Signature]) -> Result<String> {
    let body = |signature: &Signature| module.function(&signature.name).context("a declared function has no PTX");
    signatures.iter().map(|signature| define(body(signature)?, signature)).collect()
}

fn type_of(shape: Shape) -> &'static str {
    match shape {
        Shape::Bits32 => "unsigned",
        Shape::Bits64 => "unsigned long long",
        Shape::Pair => "peal_detail::pair",
    }
}

/// The argument that a marked store writes through, if the function has such a store.
fn out_parameter(function: &Function, signature: &Signature) -> Result<Option<usize>> {
    if !function.body.iter().any(|line| line.contains(OUT_MARK)) {
        return Ok(None);
    }
    let types = signature.arguments.iter().map(|(c_type, _)| c_type.as_str()).enumerate();
    match types.filter(|(_, c_type)| matches!(*c_type, "uint64_t *" | "void **")).collect::<Vec<_>>()[..] {
        [(index, _)] => Ok(Some(index)),
        _ => bail!("`{OUT_MARK}` needs an inlined function with exactly one `*mut u64` or `*mut *mut c_void`"),
    }
}

fn define(function: &Function, signature: &Signature) -> Result<String> {
    let context = || format!("cannot inline `{}`", function.name);
    let out = out_parameter(function, signature).with_context(context)?;
    let template = translate(function, out).with_context(context)?;
    ensure!(template.arguments.len() == signature.arguments.len(), "{}: its PTX has other arguments", context());

    let (mut before, mut outputs, mut inputs, mut after) = (vec![], vec![], vec![], vec![]);
    if let Some(shape) = template.result {
        before.push(format!("{} result_;", type_of(shape)));
        match shape {
            Shape::Bits32 => outputs.push(r#""=r"(result_)"#),
            Shape::Bits64 => outputs.push(r#""=l"(result_)"#),
            Shape::Pair => outputs.extend([r#""=l"(result_.word[0])"#, r#""=l"(result_.word[1])"#]),
        }
    }
    for (index, ((c_type, name), shape)) in signature.arguments.iter().zip(&template.arguments).enumerate() {
        ensure!(!matches!(c_type.as_str(), "float" | "double"), "{}: `{name}` is not an integer", context());
        if out == Some(index) {
            before.extend(["unsigned long long out_;".to_owned(), "unsigned wrote_;".to_owned()]);
            outputs.extend([r#""=l"(out_)"#, r#""=r"(wrote_)"#]);
            inputs.push(format!(r#""l"((unsigned long long)({name} != nullptr))"#));
            after.push(format!("if (wrote_) *{name} = ({})out_;", c_type[..c_type.len() - 1].trim()));
            continue;
        }
        match shape {
            Shape::Bits32 => inputs.push(format!(r#""r"((unsigned){name})"#)),
            Shape::Bits64 => inputs.push(format!(r#""l"((unsigned long long){name})"#)),
            Shape::Pair => inputs.extend([0, 1].map(|word| format!(r#""l"(peal_detail::word({name}, {word}))"#))),
        }
    }
    if template.uses_scratch {
        inputs.push(r#""r"(peal_detail::scratch())"#.to_owned());
    }
    after.extend(template.result.map(|_| format!("return ({})result_;", signature.returns)));

    let (outputs, inputs) = (outputs.join(", "), inputs.join(", "));
    let assembly = format!(
        "asm volatile(R\"ptx({})ptx\"\n        : {outputs}\n        : {inputs}\n        : \"memory\");",
        template.text
    );
    let body: String = [before, vec![assembly], after].concat().iter().map(|line| format!("    {line}\n")).collect();
    Ok(format!("\nPEAL_DEVICE {} {{\n{body}}}\n", signature.text))
}
