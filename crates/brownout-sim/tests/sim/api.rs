//! Guards the public interface, which may grow and never shrink or change.
//!
//! `api.txt` lists it. The lint `unreachable_pub` sees to it that all which says `pub` is reachable.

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

fn keep_what_binds(attributes: &mut Vec<Attribute>) {
    attributes.retain(|attribute| {
        ["derive", "non_exhaustive", "cfg"].iter().any(|name| attribute.path().is_ident(name))
    });
}

/// `item` with one member at a time, and with nothing that a user cannot see.
fn promises(item: Item, types: &BTreeSet<String>) -> Vec<Item> {
    match item {
        Item::Use(mut item) if is_public(&item.vis) => {
            keep_what_binds(&mut item.attrs);
            vec![item.into()]
        }
        Item::Mod(item) if is_public(&item.vis) => {
            vec![syn::ItemMod { attrs: Vec::new(), ..item }.into()]
        }
        Item::Type(item) if is_public(&item.vis) => {
            vec![syn::ItemType { attrs: Vec::new(), ..item }.into()]
        }
        Item::Struct(mut item) if is_public(&item.vis) => {
            keep_what_binds(&mut item.attrs);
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
            keep_what_binds(&mut item.attrs);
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
fn the_interface_is_the_one_that_is_listed() {
    let home = Path::new(env!("CARGO_MANIFEST_DIR"));
    let items = items(&home.join("src"));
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
        items.into_iter().flat_map(|item| promises(item, &types)).map(line).collect();
    let listed: BTreeSet<String> =
        fs::read_to_string(home.join("api.txt")).unwrap().lines().map(str::to_owned).collect();
    let [gone, new] = [listed.difference(&now), now.difference(&listed)]
        .map(|lines| lines.map(|line| format!("{line}\n")).collect::<String>());
    assert!(
        gone.is_empty() && new.is_empty(),
        "gone or changed, which breaks users:\n{gone}\nnew, to be reviewed and added to api.txt:\n{new}"
    );
    assert!(!now.iter().any(|line| line.contains("brownout_")), "an internal crate shows through");
}

/// What the listing cannot show: automatic traits, and what macros implement.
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
