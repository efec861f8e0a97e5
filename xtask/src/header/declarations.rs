//! `peal.h`, from cbindgen's reading of the Rust sources.

use std::mem;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use cbindgen::ir::{self, Function, ItemContainer};
use cbindgen::{Bindings, Builder, Config, Layout};

use super::families::FAMILIES;
use super::module::Module;
use crate::process::Run;
use crate::{ptx, workspace};

/// Writes the sources that cbindgen cannot read as they are, and lists all that it reads. Where two define a name,
/// the first one's is taken.
fn sources() -> Result<Vec<PathBuf>> {
    let source = |path: &str| workspace::root().join(path);
    let rewritten = |name: &str, text: &str| {
        let path = workspace::target().join("header").join(name);
        workspace::write_if_changed(&path, text).map(|()| path)
    };
    // cbindgen skips what is inside a macro call, but reads a module.
    let paths = workspace::read(&source("core/src/proto/path.rs"))?.replace("with_names! {", "mod with_names {");
    Ok(vec![
        source("ffi/src/lib.rs"),
        rewritten("table.rs", &expanded_table()?)?,
        source("device-kernels/src/lib.rs"),
        source("core/src/proto/list_protocol.rs"),
        source("core/src/proto/mode.rs"),
        rewritten("path.rs", &paths)?,
        source("core/src/proto/wire/share.rs"),
    ])
}

/// The device crate's module `c_api::table`, with its macro expanded into the thread, warp and block functions.
fn expanded_table() -> Result<String> {
    let expanded = ptx::C_API.cargo("rustc")?.args(["--", "-Zunpretty=expanded"]).read()?;
    // rustc indents each module by four spaces.
    let table = expanded.split_once("\n    mod table {\n").and_then(|(_, rest)| rest.split_once("\n    }\n"));
    Ok(table.context("the expanded device crate has no module `c_api::table`")?.0.to_owned())
}

/// The header, and what the bodies must match.
pub struct Declarations {
    pub header: String,
    pub device: Vec<Signature>,
}

/// A C function's declaration.
#[derive(Clone)]
pub struct Signature {
    /// All of it, on one line and without the semicolon.
    pub text: String,
    pub name: String,
    /// Its name in Rust, which tells overloads apart by a part that starts with `__`.
    pub symbol: String,
    pub returns: String,
    /// Each argument's type and name.
    pub arguments: Vec<(String, String)>,
}

impl Signature {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().trim_end_matches(';');
        let split = |declarator: &str| {
            let (kind, name) = declarator.split_at(declarator.rfind([' ', '*'])? + 1);
            Some((kind.trim().to_owned(), name.to_owned()))
        };
        let parse = || {
            let (head, arguments) = text.strip_suffix(')')?.split_once('(')?;
            let (returns, name) = split(head)?;
            let arguments = arguments.split(", ").filter(|argument| !matches!(*argument, "" | "void")).map(split);
            let (symbol, arguments) = (name.clone(), arguments.collect::<Option<_>>()?);
            Some(Self { text: text.to_owned(), name, symbol, returns, arguments })
        };
        parse().with_context(|| format!("cannot read the declaration `{text}`"))
    }

    /// The suffix that says who calls.
    pub fn level(&self) -> &'static str {
        ["_warp", "_block", "_warpgroup"].into_iter().find(|level| self.name.ends_with(level)).unwrap_or_default()
    }

    /// For a block's function, the warpgroup's.
    pub fn as_warpgroup(&self) -> Option<Self> {
        let name = format!("{}_warpgroup", self.name.strip_suffix("_block")?);
        Some(Self { text: self.text.replacen(&self.name, &name, 1), name, ..self.clone() })
    }
}

impl Declarations {
    /// Declares as device functions those that `module` defines, and the rest as the library's.
    pub fn generate(module: &Module) -> Result<Self> {
        let mut bindings = read_sources()?;
        let functions = mem::take(&mut bindings.functions).into_iter();
        let (device, host): (Vec<_>, _) = functions.partition(|f| module.function(f.path.name()).is_some());
        for body in module.functions.iter().filter(|body| body.exported) {
            ensure!(device.iter().any(|f| f.path.name() == body.name), "cbindgen did not find `{}`", body.name);
        }

        let types = render(&mut bindings, Vec::new())?;
        bindings.constants.clear();
        bindings.items.clear();
        let host = render(&mut bindings, host)?;

        bindings.config.cpp_compat = false;
        let mut declared = Vec::new();
        for mut function in device {
            let symbol = function.path.name().to_owned();
            function.path = ir::Path::new(symbol.split("__").next().unwrap_or_default());
            (bindings.config.documentation, bindings.config.function.prefix) = (false, None);
            bindings.config.function.args = Layout::Horizontal;
            let signature = Signature { symbol, ..Signature::parse(&render(&mut bindings, vec![function.clone()])?)? };

            (bindings.config.documentation, bindings.config.function.prefix) = (true, Some("PEAL_DEVICE".into()));
            let mut text = render(&mut bindings, vec![function])?;
            if let Some(warpgroup) = signature.as_warpgroup() {
                text += &format!("\nPEAL_DEVICE {};", warpgroup.text);
            }
            // The levels of one operation stand together, under its one comment.
            let gap = if signature.level().is_empty() { "\n" } else { "" };
            declared.push((signature, format!("{gap}{text}\n")));
        }
        let families = FAMILIES.iter().rev().map(|family| {
            let own = declared.iter().filter(|(signature, _)| family.has(&signature.symbol));
            family.guard(own.map(|(_, text)| text.as_str()).collect::<String>().trim())
        });
        let device = families.collect::<Vec<_>>().join("\n");
        let header = include_str!("peal.h.in").replace("@VERSION@", workspace::VERSION).replace("@TYPES@", &types);
        let header = header.replace("@HOST@", &host).replace("@DEVICE@", device.trim());
        Ok(Self { header, device: declared.into_iter().map(|(signature, _)| signature).collect() })
    }
}

fn read_sources() -> Result<Bindings> {
    let mut config = Config::from_file(workspace::root().join("cbindgen.toml")).map_err(|error| anyhow!(error))?;
    let sources = sources()?;
    let read =
        |config: &Config| sources.iter().fold(Builder::new().with_config(config.clone()), Builder::with_src).generate();
    // Excluding what is private, rather than dropping it afterwards, also leaves out the types that only it uses.
    let all = read(&config)?;
    let constants = all.constants.iter().filter(|constant| !constant.export_name.starts_with("PEAL_"));
    let functions = all.functions.iter().filter(|f| f.extern_decl);
    let private = constants.map(|constant| &constant.path).chain(functions.map(|function| &function.path));
    let private = private.chain(all.globals.iter().map(|global| &global.path));
    config.export.exclude.extend(private.map(|path| path.name().to_owned()));
    let mut bindings = read(&config)?;

    // An alias that has an enum's name stands for that enum.
    let enums = bindings.items.iter().filter(|item| matches!(item, ItemContainer::Enum(_)));
    let enums: Vec<_> = enums.map(|item| item.deref().export_name().to_owned()).collect();
    bindings.items.retain(|item| !matches!(item, ItemContainer::Typedef(alias) if enums.contains(&alias.export_name)));
    for item in &mut bindings.items {
        let name = item.deref().export_name().to_owned();
        ensure!(name.starts_with("peal_"), "the type `{name}` needs a peal_ name in cbindgen.toml");
        if let ItemContainer::Enum(enumeration) = item {
            let prefix = if name == "peal_status_t" { "peal" } else { name.trim_end_matches("_t") }.to_uppercase();
            for variant in &mut enumeration.variants {
                variant.export_name = format!("{prefix}_{}", variant.export_name);
            }
        }
    }
    Ok(bindings)
}

/// Whatever `bindings` still holds, and these functions.
fn render(bindings: &mut Bindings, functions: Vec<Function>) -> Result<String> {
    bindings.functions = functions;
    let mut bytes = Vec::new();
    bindings.write(&mut bytes);
    // Each type has a typedef, so the tag that cbindgen writes at every use is only noise.
    let text = String::from_utf8(bytes)?;
    let text = if bindings.items.is_empty() { text.replace("struct peal_", "peal_") } else { text };
    // C has no use for rustdoc's links, and NVRTC has no <stdint.h>.
    let plain = [("[`", "`"), ("`]", "`"), ("UINT64_MAX", "0xffffffffffffffffull"), ("UINT32_MAX", "0xffffffffu")];
    Ok(plain.iter().fold(text.trim().to_owned(), |text, (from, to)| text.replace(from, to)))
}
