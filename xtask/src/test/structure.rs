//! The host core's structure: imports go one way, a path is named in few places, and no two types share a name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

use crate::tally::Tally;
use crate::workspace;

/// Each folder may use only those of later rows.
const LAYERS: &[&[&str]] =
    &[&["api"], &["runtime"], &["transport"], &["proxy", "control"], &["queues"], &["memory"], &["sys"], &["proto"]];

/// The files that have a row for each path: the enum, the settings and the providers.
const PATH_TABLES: [&str; 3] = ["proto/path.rs", "proto/config/table.rs", "transport/mod.rs"];

/// Mapping is a property of an import, and has no folder.
const NOT_A_TRANSPORT: &str = "mapped";

pub fn check(tally: &mut Tally) -> Result<()> {
    let root = workspace::root().join("core/src");
    let mut sources = Vec::new();
    for file in workspace::files_in(&root, &["rs"])? {
        sources.push(Source::parse(file.strip_prefix(&root)?, &workspace::read(&file)?)?);
    }
    sources.retain(|source| !source.module.iter().any(|name| name == "tests" || name == "fake"));
    let report = |faults: Vec<String>| {
        ensure!(faults.is_empty(), "{}", faults.join("\n"));
        Ok(())
    };
    tally.check("imports between the core's folders go one way", report(wrong_way_imports(&sources)));
    tally.check("a path is named only in its folder and the three tables", report(stray_path_names(&sources)));
    tally.check("no two types of the core share a name", report(shared_type_names(&sources)));
    Ok(())
}

/// What one file's code names, leaving out its tests and its comments.
#[derive(Default)]
struct Source {
    file: String,
    /// The path of its module from the crate's root.
    module: Vec<String>,
    /// Every path that it uses, with `self` and `super` resolved, and without `crate`.
    own_paths: Vec<Vec<String>>,
    /// Each `Type::Name`, each `.field`, and each string.
    words: Vec<String>,
    types: Vec<String>,
    /// The variants of its enum `Path`, in lower case.
    paths: Vec<String>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test = |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test))
}

impl Source {
    fn parse(file: &Path, text: &str) -> Result<Self> {
        let names = file.with_extension("").iter().map(|name| name.to_string_lossy().into_owned()).collect::<Vec<_>>();
        let module = names.into_iter().filter(|name| name != "mod" && name != "lib").collect();
        let mut source = Self { file: file.display().to_string(), module, ..Self::default() };
        source.visit_file(&syn::parse_file(text)?);
        Ok(source)
    }

    /// The folder that holds it, from the crate's root.
    fn folder(&self) -> Vec<&str> {
        self.file.rsplit_once('/').map_or(Vec::new(), |(folder, _)| folder.split('/').collect())
    }

    fn note_path(&mut self, path: &[String]) {
        self.words.extend(path.windows(2).map(|pair| pair.join("::")));
        let supers = path.iter().take_while(|name| *name == "super").count();
        let (base, rest) = match path.first().map(String::as_str) {
            Some("crate") => (&[][..], &path[1..]),
            Some("self") => (&self.module[..], &path[1..]),
            Some("super") => (&self.module[..self.module.len().saturating_sub(supers)], &path[supers..]),
            // The root names its modules directly.
            _ if self.module.is_empty() => (&[][..], path),
            _ => return,
        };
        self.own_paths.push([base, rest].concat());
    }

    fn note_use(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.note_use(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.note_path(&with(&name.ident)),
            UseTree::Rename(rename) => self.note_path(&with(&rename.ident)),
            UseTree::Glob(_) => self.note_path(prefix),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.note_use(prefix, tree)),
        }
    }
}

impl Visit<'_> for Source {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(syn::ItemMod { attrs, .. })
            | Item::Fn(syn::ItemFn { attrs, .. })
            | Item::Impl(syn::ItemImpl { attrs, .. })
            | Item::Use(syn::ItemUse { attrs, .. })
                if is_for_tests(attrs) =>
            {
                return;
            }
            Item::Use(item) => self.note_use(&[], &item.tree),
            Item::Enum(item) if item.ident == "Path" => {
                self.paths = item.variants.iter().map(|variant| variant.ident.to_string().to_lowercase()).collect();
            }
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) => self.types.push(ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_attribute(&mut self, _: &Attribute) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.note_path(&path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>());
        visit::visit_path(self, path);
    }

    fn visit_expr_field(&mut self, field: &syn::ExprField) {
        // Only settings have fields that are named for paths.
        let base = match &*field.base {
            syn::Expr::Path(base) => base.path.get_ident().cloned(),
            syn::Expr::Field(syn::ExprField { member: syn::Member::Named(name), .. }) => Some(name.clone()),
            syn::Expr::MethodCall(call) => Some(call.method.clone()),
            _ => None,
        };
        if let (Some(base), syn::Member::Named(name)) = (base, &field.member) {
            self.words.push(format!("{base}.{name}"));
        }
        visit::visit_expr_field(self, field);
    }

    fn visit_expr_struct(&mut self, value: &syn::ExprStruct) {
        for field in value.fields.iter().filter(|_| value.path.is_ident("Config")) {
            if let syn::Member::Named(name) = &field.member {
                self.words.push(format!("config.{name}"));
            }
        }
        visit::visit_expr_struct(self, value);
    }

    fn visit_lit_str(&mut self, text: &syn::LitStr) {
        self.words.push(text.value());
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        match syn::parse2::<syn::File>(call.tokens.clone()) {
            Ok(items) => self.visit_file(&items),
            Err(_) => self.words.push(call.tokens.to_string().replace(" :: ", "::").replace(" . ", ".")),
        }
    }
}

fn wrong_way_imports(sources: &[Source]) -> Vec<String> {
    let layer = |folder: &str| LAYERS.iter().position(|row| row.contains(&folder));
    // The root gives short names to items of every layer.
    let exported = sources.iter().filter(|source| source.module.is_empty()).flat_map(|root| &root.own_paths);
    let exported: BTreeMap<_, _> = exported.filter_map(|path| Some((path.last()?, path))).collect();
    let folders: BTreeSet<_> = sources.iter().map(Source::folder).collect();
    let (mut faults, mut between_siblings) = (Vec::new(), BTreeSet::new());
    for source in sources {
        let from = source.folder();
        for path in source.own_paths.iter().filter(|path| !path.is_empty() && !from.is_empty()) {
            let path = exported.get(&path[0]).filter(|_| layer(&path[0]).is_none()).map_or(path, |path| path);
            let to: Vec<_> = path.iter().map(String::as_str).collect();
            let shared = from.iter().zip(&to).take_while(|(from, to)| from == to).count();
            if shared == 0 && layer(to[0]).is_some_and(|to| layer(from[0]).is_none_or(|from| from >= to)) {
                faults.push(format!("{} uses {}, which is not in a layer below it", source.file, to.join("::")));
            } else if shared != 0 && shared < from.len().min(to.len()) && folders.contains(&to[..=shared]) {
                between_siblings.insert((from[..=shared].join("/"), to[..=shared].join("/")));
            }
        }
    }
    // What is left once the folders that nothing uses are taken away, again and again, is in or behind a cycle.
    while let Some((unused, _)) =
        between_siblings.iter().find(|(from, _)| !between_siblings.iter().any(|(_, to)| to == from)).cloned()
    {
        between_siblings.retain(|(from, _)| *from != unused);
    }
    faults.extend(between_siblings.iter().map(|(from, to)| format!("{from} uses {to}, in or behind a cycle")));
    faults
}

fn stray_path_names(sources: &[Source]) -> Vec<String> {
    let paths: Vec<_> =
        sources.iter().flat_map(|source| &source.paths).filter(|path| *path != NOT_A_TRANSPORT).collect();
    let mut faults = Vec::from_iter(paths.is_empty().then(|| "the enum `Path` was not found".to_owned()));
    for (source, path) in sources.iter().flat_map(|source| paths.iter().map(move |path| (source, path))) {
        if PATH_TABLES.contains(&&*source.file) || source.file.starts_with(&format!("transport/{path}/")) {
            continue;
        }
        let variant = format!("Path::{}{}", path[..1].to_uppercase(), &path[1..]);
        let names = [variant, format!("config.{path}"), format!("PEAL_{}", path.to_uppercase())];
        let has_name = |word: &str, name: &str| {
            word.match_indices(name)
                .any(|(at, _)| !word[at + name.len()..].starts_with(|c: char| c == '_' || c.is_alphanumeric()))
        };
        let mut found =
            Vec::from_iter(names.into_iter().filter(|name| source.words.iter().any(|word| has_name(word, name))));
        if source.own_paths.iter().any(|used| used.starts_with(&["transport".into(), path.to_string()])) {
            found.push(format!("transport::{path}"));
        }
        faults.extend(found.iter().map(|name| format!("{} names {name}; decide by the path's `Caps`", source.file)));
    }
    faults
}

fn shared_type_names(sources: &[Source]) -> Vec<String> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for source in sources {
        source.types.iter().for_each(|name| files.entry(name).or_default().push(&*source.file));
    }
    let shared = files.into_iter().filter(|(_, files)| files.len() > 1);
    shared.map(|(name, files)| format!("{name} is defined in {}", files.join(" and "))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A small core with these files too.
    fn core_with(files: &[(&str, &str)]) -> Vec<Source> {
        let base = [
            ("lib.rs", "pub use api::Context; pub use proto::error::Error;"),
            ("proto/path.rs", "with_names! { pub enum Path { Mapped = 0, Tcp = 1 } }"),
            ("transport/am/mod.rs", "struct Initiator;"),
            ("transport/tcp/mod.rs", "use super::am; use crate::{Error, proxy::Proxy}; const P: Path = Path::Tcp;"),
        ];
        base.iter().chain(files).map(|(file, text)| Source::parse(file.as_ref(), text).unwrap()).collect()
    }

    #[test]
    fn an_import_upwards_sideways_or_in_a_cycle_is_found() {
        assert_eq!(wrong_way_imports(&core_with(&[("sys/a.rs", "#[cfg(test)] use crate::api;")])), [""; 0]);
        for (file, text, fault) in [
            ("proxy/a.rs", "use crate::{transport::Caps, Error};", "uses transport::Caps"),
            ("proxy/a.rs", "fn f() { crate::control::f() }", "uses control::f"),
            ("sys/a/b.rs", "use super::super::super::memory::*;", "uses memory"),
            ("runtime/a.rs", "use crate::Context;", "uses api::Context"),
            ("transport/am/a.rs", "use crate::transport::tcp::TcpLink;", "transport/am uses transport/tcp"),
        ] {
            let faults = wrong_way_imports(&core_with(&[(file, text)]));
            assert!(faults.first().is_some_and(|first| first.contains(fault)), "{text}: {faults:?}");
        }
    }

    #[test]
    fn a_path_is_found_by_its_variant_its_setting_its_variable_and_its_folder() {
        let faults = |body: &str| stray_path_names(&core_with(&[("runtime/a.rs", &format!("fn f() {{ {body}; }}"))]));
        assert_eq!(faults("/* Path::Tcp */ (Path::Mapped, config.tcp_port, socket.tcp)"), [""; 0]);
        for body in [
            "Path::Tcp",
            "matches!(path, Path::Tcp)",
            "self.config.tcp",
            "context.config().tcp",
            "Config { tcp: No }",
            "format!(\"PEAL_TCP is no\")",
            "crate::transport::tcp::f()",
        ] {
            assert_eq!(faults(body).len(), 1, "{body}");
        }
    }

    #[test]
    fn a_type_name_that_is_used_twice_is_found() {
        let faults = shared_type_names(&core_with(&[("api/a.rs", "enum Initiator {}")]));
        assert_eq!(faults, ["Initiator is defined in transport/am/mod.rs and api/a.rs"]);
    }
}
