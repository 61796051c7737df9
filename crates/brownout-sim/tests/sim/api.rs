//! Guards the public API, which may grow but must never shrink or change.
//!
//! `api.txt` lists the API. The `unreachable_pub` lint ensures that every `pub` item is really
//! public.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use brownout_sim::work::{Counted, CountedFile, Receipt};
use brownout_sim::*;
use syn::{Attribute, Fields, ImplItem, Item, TraitItem, Type, Visibility, parse_quote};

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn keep_api_attributes(attributes: &mut Vec<Attribute>) {
    attributes.retain(|attribute| {
        ["derive", "non_exhaustive", "cfg"].iter().any(|name| attribute.path().is_ident(name))
    });
}

/// Splits `item` into one item for each public member, without bodies, docs or private fields.
fn api_entries(item: Item, types: &BTreeSet<String>) -> Vec<Item> {
    match item {
        Item::Use(mut item) if is_public(&item.vis) => {
            keep_api_attributes(&mut item.attrs);
            vec![item.into()]
        }
        Item::Mod(item) if is_public(&item.vis) => {
            vec![syn::ItemMod { attrs: Vec::new(), ..item }.into()]
        }
        Item::Type(item) if is_public(&item.vis) => {
            vec![syn::ItemType { attrs: Vec::new(), ..item }.into()]
        }
        Item::Struct(mut item) if is_public(&item.vis) => {
            keep_api_attributes(&mut item.attrs);
            let public = item
                .fields
                .iter()
                .filter(|field| is_public(&field.vis))
                .map(|field| syn::Field { attrs: Vec::new(), ..field.clone() });
            let alone = |field: syn::Field| Fields::Named(parse_quote!({ #field }));
            let bare = if item.fields.is_empty() {
                Fields::Unit
            } else {
                Fields::Unnamed(parse_quote!((_)))
            };
            public
                .map(alone)
                .chain([bare])
                .map(|fields| syn::ItemStruct { fields, ..item.clone() }.into())
                .collect()
        }
        Item::Enum(mut item) if is_public(&item.vis) => {
            keep_api_attributes(&mut item.attrs);
            let alone = |variant: &syn::Variant| {
                [syn::Variant { attrs: Vec::new(), ..variant.clone() }].into_iter().collect()
            };
            item.variants
                .iter()
                .map(|variant| syn::ItemEnum { variants: alone(variant), ..item.clone() }.into())
                .collect()
        }
        Item::Trait(item) if is_public(&item.vis) => {
            let bare = |member: &TraitItem| match member.clone() {
                TraitItem::Fn(method) => syn::TraitItemFn {
                    attrs: Vec::new(),
                    default: method.default.as_ref().map(|_| parse_quote!({})),
                    ..method
                }
                .into(),
                TraitItem::Type(alias) => syn::TraitItemType { attrs: Vec::new(), ..alias }.into(),
                other => other,
            };
            item.items
                .iter()
                .map(|member| {
                    syn::ItemTrait { attrs: Vec::new(), items: vec![bare(member)], ..item.clone() }
                        .into()
                })
                .collect()
        }
        Item::Impl(item) => {
            let with = |items: Vec<ImplItem>| {
                syn::ItemImpl { attrs: Vec::new(), items, ..item.clone() }.into()
            };
            let bare = |member: &ImplItem| match member.clone() {
                ImplItem::Fn(mut method) if is_public(&method.vis) => {
                    method.sig.inputs.iter_mut().for_each(|input| {
                        if let syn::FnArg::Receiver(receiver) = input
                            && receiver.reference.is_none()
                        {
                            receiver.mutability = None
                        }
                    });
                    Some(
                        syn::ImplItemFn { attrs: Vec::new(), block: parse_quote!({}), ..method }
                            .into(),
                    )
                }
                ImplItem::Const(constant) if is_public(&constant.vis) => {
                    Some(syn::ImplItemConst { attrs: Vec::new(), ..constant }.into())
                }
                _ => None,
            };
            let is_ours = matches!(&*item.self_ty, Type::Path(path) if path.path.segments.iter().any(|part| types.contains(&part.ident.to_string())));
            item.items
                .iter()
                .filter_map(bare)
                .map(|member| with(vec![member]))
                .chain((is_ours && item.trait_.is_some()).then(|| with(Vec::new())))
                .collect()
        }
        _ => Vec::new(),
    }
}

fn items(dir: &Path) -> Vec<Item> {
    let of = |path: &Path| {
        if path.is_dir() {
            items(path)
        } else {
            syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap().items
        }
    };
    fs::read_dir(dir).unwrap().flat_map(|entry| of(&entry.unwrap().path())).collect()
}

#[test]
fn the_public_api_matches_api_txt() {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    let items = items(&crate_dir.join("src"));
    let name = |item: &Item| match item {
        Item::Struct(syn::ItemStruct { vis, ident, .. })
        | Item::Enum(syn::ItemEnum { vis, ident, .. })
            if is_public(vis) =>
        {
            Some(ident.to_string())
        }
        _ => None,
    };
    let types: BTreeSet<String> = items.iter().filter_map(name).collect();
    let line = |item: Item| {
        let text = prettyplease::unparse(&syn::File {
            shebang: None,
            attrs: Vec::new(),
            items: vec![item],
        });
        text.split_whitespace().collect::<Vec<&str>>().join(" ")
    };
    let now: BTreeSet<String> =
        items.into_iter().flat_map(|item| api_entries(item, &types)).map(line).collect();
    let listed: BTreeSet<String> =
        fs::read_to_string(crate_dir.join("api.txt")).unwrap().lines().map(str::to_owned).collect();
    let [gone, new] = [listed.difference(&now), now.difference(&listed)]
        .map(|lines| lines.map(|line| format!("{line}\n")).collect::<String>());
    assert!(
        gone.is_empty() && new.is_empty(),
        "gone or changed, which breaks users:\n{gone}\nnew, to be reviewed and added to api.txt:\n{new}"
    );
    assert!(
        !now.iter().any(|line| line.contains("brownout_")),
        "the API exposes an internal crate"
    );
}

/// Compile-time checks for what `api.txt` cannot show: auto traits, and traits that macros
/// implement.
const _: fn() = || {
    fn shared<T: Send + Sync + std::fmt::Debug>() {}
    fn filesystem<F: Fs>() {}
    fn text<T: std::fmt::Display>() {}
    shared::<(
        SimFs,
        SimFile,
        RealFs,
        AnyFs,
        Fault,
        Injection,
        Report,
        Finding,
        Refusal,
        IllegalNamespace,
    )>();
    shared::<(
        Counted<SimFs>,
        CountedFile<SimFile>,
        Receipt,
        conformance::Results,
        Staged<'_, SimFs>,
    )>();
    filesystem::<&Arc<Box<&mut AnyFs>>>();
    text::<Report>();
    text::<Finding>();
};
