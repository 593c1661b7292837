//! Finds the subschemas of a schema document, and what each reference points to.

use std::collections::{BTreeMap, HashMap};

use boon::Draft;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

/// The keywords that hold a schema or a list of schemas, each with the first draft that has it.
const HOLD_SCHEMAS: [(&str, u16); 16] = [
    ("not", 4),
    ("allOf", 4),
    ("anyOf", 4),
    ("oneOf", 4),
    ("additionalProperties", 4),
    ("items", 4),
    ("additionalItems", 4),
    ("propertyNames", 6),
    ("contains", 6),
    ("if", 7),
    ("then", 7),
    ("else", 7),
    ("unevaluatedProperties", 2019),
    ("unevaluatedItems", 2019),
    ("contentSchema", 2019),
    ("prefixItems", 2020),
];
/// The keywords that hold schemas by name, each with the first draft that has it.
const HOLD_NAMED_SCHEMAS: [(&str, u16); 6] = [
    ("definitions", 4),
    ("properties", 4),
    ("patternProperties", 4),
    ("dependencies", 4),
    ("$defs", 2019),
    ("dependentSchemas", 2019),
];

/// A position in [`Index::resources`].
pub(super) type ResourceId = usize;

/// The root, or a subschema with an `$id`. References and anchors inside it are relative to it.
pub(super) struct Resource<'a> {
    url: Url,
    pub(super) pointer: String,
    /// The JSON pointer of each anchor.
    pub(super) anchors: HashMap<&'a str, String>,
}

/// Where a reference leads.
pub(super) enum Target {
    /// To the subschema at this JSON pointer.
    Inside(String),
    /// To another document, which can only be one of the drafts' own metaschemas.
    Outside(Url),
}

pub(super) struct Index<'a> {
    root: &'a Value,
    pub(super) draft: Draft,
    /// The draft as a number that can be compared: 4, 6, 7, 2019 or 2020.
    pub(super) version: u16,
    pub(super) resources: Vec<Resource<'a>>,
    /// Every subschema with its resource, by JSON pointer.
    pub(super) subschemas: BTreeMap<String, (&'a Value, ResourceId)>,
    unfollowed: Vec<(&'a str, ResourceId)>,
}

impl<'a> Index<'a> {
    /// Indexes the document at `url`, which need not be valid. `None` if its draft is not known.
    pub(super) fn new(root: &'a Value, url: &str) -> Option<Self> {
        let draft = root["$schema"].as_str().map_or(Some(Draft::V2020_12), Draft::from_url)?;
        let version = match draft {
            Draft::V4 => 4,
            Draft::V6 => 6,
            Draft::V7 => 7,
            Draft::V2019_09 => 2019,
            Draft::V2020_12 => 2020,
            _ => return None,
        };
        let document =
            Resource { url: url.parse().ok()?, pointer: String::new(), anchors: HashMap::new() };
        let (resources, subschemas) = (vec![document], BTreeMap::new());
        let mut index =
            Self { root, draft, version, resources, subschemas, unfollowed: Vec::new() };
        index.add(root, String::new(), 0);
        // A reference can lead under a keyword that no draft knows, such as OpenAPI's `components`.
        while let Some((reference, from)) = index.unfollowed.pop() {
            if let Some(Target::Inside(pointer)) = index.resolve(reference, from)
                && let Some(schema) = root.pointer(&pointer)
            {
                let resource = index.resource_around(&pointer);
                index.add(schema, pointer, resource);
            }
        }
        Some(index)
    }

    pub(super) fn resolve(&self, reference: &str, from: ResourceId) -> Option<Target> {
        let (address, fragment) = split(reference)?;
        let mut resource = self.resources.get(from)?;
        if !address.is_empty() {
            let url = resource.url.join(address).ok()?;
            match self.resources.iter().find(|resource| resource.url == url) {
                Some(found) => resource = found,
                None => return resource.url.join(reference).ok().map(Target::Outside),
            }
        }
        if fragment.is_empty() || fragment.starts_with('/') {
            return Some(Target::Inside(format!("{}{fragment}", resource.pointer)));
        }
        resource.anchors.get(fragment.as_str()).cloned().map(Target::Inside)
    }

    /// The value of `keyword` in the subschema at `pointer`.
    pub(super) fn keyword(&self, pointer: &str, keyword: &str) -> Option<&'a Value> {
        self.root.pointer(pointer)?.get(keyword)
    }

    fn add(&mut self, schema: &'a Value, pointer: String, outer: ResourceId) {
        if !(schema.is_object() || schema.is_boolean()) || self.subschemas.contains_key(&pointer) {
            return;
        }
        let resource = self.add_names(schema, &pointer, outer);
        self.subschemas.insert(pointer.clone(), (schema, resource));
        let references = ["$ref", "$dynamicRef"].iter().filter_map(|word| schema[word].as_str());
        self.unfollowed.extend(references.map(|reference| (reference, resource)));

        let version = self.version;
        for (keyword, _) in HOLD_SCHEMAS.iter().filter(|(_, since)| *since <= version) {
            let Some(held) = schema.get(keyword) else { continue };
            let place = child(&pointer, keyword);
            for (position, item) in held.as_array().into_iter().flatten().enumerate() {
                self.add(item, format!("{place}/{position}"), resource);
            }
            self.add(held, place, resource);
        }
        for (keyword, _) in HOLD_NAMED_SCHEMAS.iter().filter(|(_, since)| *since <= version) {
            for (name, held) in schema[keyword].as_object().into_iter().flatten() {
                self.add(held, child(&child(&pointer, keyword), name), resource);
            }
        }
    }

    /// Records a subschema's `$id` and anchors, and returns the resource that it belongs to.
    fn add_names(&mut self, schema: &'a Value, pointer: &str, outer: ResourceId) -> ResourceId {
        // The older drafts ignore everything beside a `$ref`.
        if self.version < 2019 && schema.get("$ref").is_some() {
            return outer;
        }
        let id = schema[if self.version == 4 { "id" } else { "$id" }].as_str().unwrap_or_default();
        let (address, fragment) = id.split_once('#').unwrap_or((id, ""));
        let mut resource = outer;
        if !address.is_empty()
            && let Ok(url) = self.resources[outer].url.join(address)
        {
            resource = self.resources.len();
            self.resources.push(Resource { url, pointer: pointer.into(), anchors: HashMap::new() });
        }
        let anchors = [
            Some(fragment).filter(|_| self.version < 2019),
            schema["$anchor"].as_str().filter(|_| self.version >= 2019),
            schema["$dynamicAnchor"].as_str().filter(|_| self.version >= 2020),
        ];
        for anchor in anchors.into_iter().flatten().filter(|anchor| !anchor.is_empty()) {
            self.resources[resource].anchors.insert(anchor, pointer.into());
        }
        resource
    }

    fn resource_around(&self, mut pointer: &str) -> ResourceId {
        while let Some((parent, _)) = pointer.rsplit_once('/') {
            if let Some((_, resource)) = self.subschemas.get(parent) {
                return *resource;
            }
            pointer = parent;
        }
        0
    }
}

/// The JSON pointer of the member `name` of the value at `pointer`.
pub(super) fn child(pointer: &str, name: &str) -> String {
    format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"))
}

/// Splits a reference into its address and its decoded fragment.
pub(super) fn split(reference: &str) -> Option<(&str, String)> {
    let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    Some((address, percent_decode_str(fragment).decode_utf8().ok()?.into_owned()))
}
