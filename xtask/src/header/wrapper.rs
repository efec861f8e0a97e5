//! The C++ function around each `asm` statement.

use anyhow::{Context, Result, bail, ensure};

use super::declarations::Signature;
use super::inline::{OUT_MARK, Shape, translate};
use super::module::{Function, Module, words};

/// Defines the functions that `signatures` declare, after the cold functions that they call.
pub fn define_all(module: &Module, signatures: &[Signature]) -> Result<String> {
    let mut cold = Vec::new();
    let mut inlined = String::new();
    for signature in signatures {
        let function = module.function(&signature.name).context("a declared function has no PTX")?;
        collect_cold(module, function, &mut Vec::new(), &mut cold)?;
        inlined += &define(module, function, signature, "PEAL_DEVICE")?;
    }
    // `used` keeps the name and the arguments as the assembly expects them. Taking the function's address would
    // too, but then ptxas gives it a stack frame.
    let qualifiers = "extern \"C\" inline __device__ __noinline__ __attribute__((used))";
    let cold = cold.iter().map(|function| define(module, function, &cold_signature(function)?, qualifiers));
    Ok(cold.collect::<Result<String>>()? + &inlined)
}

/// Adds the cold functions that `function` reaches to `order`, each after those that it calls.
fn collect_cold<'a>(
    module: &'a Module,
    function: &'a Function,
    callers: &mut Vec<&'a str>,
    order: &mut Vec<&'a Function<'a>>,
) -> Result<()> {
    ensure!(!callers.contains(&function.name), "`{}` is recursive, which needs a stack", function.name);
    callers.push(function.name);
    for callee in callees(module, function) {
        if !order.iter().any(|known| known.name == callee.name) {
            collect_cold(module, callee, callers, order)?;
            order.push(callee);
        }
    }
    callers.pop();
    Ok(())
}

fn callees<'a>(module: &'a Module, caller: &Function) -> Vec<&'a Function<'a>> {
    let calls = |name| caller.body.iter().any(|line| line.contains(name) && words(line).any(|word| word == name));
    module.functions.iter().filter(|callee| callee.is_cold() && calls(callee.name)).collect()
}

/// Only the assembly calls a cold function, so its C types need only have the right shapes.
fn cold_signature(function: &Function) -> Result<Signature> {
    let c_type = |declaration: &str| Shape::of(declaration).map(type_of).context(function.name.to_owned());
    let returns = function.result.map_or(Ok("void"), c_type)?;
    let arguments = function.parameters.iter().enumerate();
    let arguments = arguments.map(|(index, declaration)| Ok(format!("{} a{index}", c_type(declaration)?)));
    let arguments = arguments.collect::<Result<Vec<_>>>()?.join(", ");
    Signature::parse(&format!("{returns} {}({arguments})", function.name))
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

fn define(module: &Module, function: &Function, signature: &Signature, qualifiers: &str) -> Result<String> {
    let context = || format!("cannot inline `{}`", function.name);
    let out = out_parameter(function, signature).with_context(context)?;
    let template = translate(function, out).with_context(context)?;
    ensure!(template.arguments.len() == signature.arguments.len(), "{}: its PTX has other arguments", context());

    let (mut before, mut outputs, mut inputs, mut after) = (vec![], vec![], vec![], vec![]);
    for callee in callees(module, function) {
        before.push(format!(
            "if (peal_detail::never()) {}({});",
            callee.name,
            vec!["{}"; callee.parameters.len()].join(", ")
        ));
    }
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
    after.extend(template.result.map(|_| format!("return ({})result_;", signature.returns)));

    let (outputs, inputs) = (outputs.join(", "), inputs.join(", "));
    let assembly = format!(
        "asm volatile(R\"ptx({})ptx\"\n        : {outputs}\n        : {inputs}\n        : \"memory\");",
        template.text
    );
    let body: String = [before, vec![assembly], after].concat().iter().map(|line| format!("    {line}\n")).collect();
    Ok(format!("\n{qualifiers} {} {{\n{body}}}\n", signature.text))
}
