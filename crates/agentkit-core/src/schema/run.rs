//! Applies a [`Graph`] to a value.
//!
//! `seen` has a flag for each member of the present object or array, set once a rule has evaluated
//! that member. It is empty unless an `unevaluatedProperties` or `unevaluatedItems` needs it.

use std::{collections::HashMap, fmt::Display, mem, ptr};

use boon::{ErrorKind, SchemaIndex};
use serde_json::{Map, Value};

use super::graph::{Contains, Graph, Items, Node, NodeId, Pattern, Properties, ROOT, Rest, Rule};
use super::{index::ResourceId, pattern::Backtracking, report::Report};

/// The most subschemas that may apply within one another, which bounds the stack.
const MAX_DEPTH: usize = 1024;
/// A verdict that took fewer steps is cheaper to find again than to keep.
const STEPS_WORTH_KEEPING: u64 = 32;
/// How many references are followed to find the tags and the type of a union's branch.
const MAX_HOPS: usize = 8;

type Verdict = Result<bool, TooComplex>;
/// A subschema and a value, which is known by its address.
type Visit = (NodeId, *const Value);

pub(super) struct Run<'g> {
    graph: &'g Graph,
    pub(super) work: Work,
    pub(super) report: Report,
    /// The visits that have begun and not ended, the outermost first.
    scope: Vec<Visit>,
    depth: usize,
    /// The verdicts on the targets of references. They keep a recursive union from checking each
    /// level of a value once for every branch above it.
    verdicts: HashMap<Visit, bool>,
    /// How often a verdict has depended on `scope`. Such a verdict cannot be kept.
    scope_uses: u64,
}

impl<'g> Run<'g> {
    pub(super) fn new(graph: &'g Graph, value: &Value) -> Self {
        Self {
            graph,
            work: Work::allowed_for(value),
            report: Report::default(),
            scope: Vec::new(),
            depth: 0,
            verdicts: HashMap::new(),
            scope_uses: 0,
        }
    }

    /// Whether the value is valid. If it is not, the report has its faults.
    pub(super) fn check(&mut self, value: &Value) -> Verdict {
        if self.visit(ROOT, value, &mut [])? {
            return Ok(true);
        }
        (self.work, self.report.is_on) = (Work::allowed_for(value), true);
        // If this runs out of steps, the faults that it found until then still stand.
        let _ = self.visit(ROOT, value, &mut []);
        Ok(false)
    }

    fn visit(&mut self, id: NodeId, value: &Value, outer_seen: &mut [bool]) -> Verdict {
        let node = &self.graph.nodes[id];
        self.work.spend(1)?;
        if self.depth == MAX_DEPTH {
            return Err(TooComplex);
        }
        if self.is_cycle(id, value) {
            return Ok(false);
        }
        let tracks = node.has_unevaluated() || !outer_seen.is_empty();
        let mut seen = vec![false; if tracks { member_count(value) } else { 0 }];
        self.work.spend(seen.len() / 8)?;
        self.scope.push((id, value));
        self.depth += 1;
        let valid = self.apply_all(node, value, &mut seen)?;
        self.depth -= 1;
        self.scope.pop();
        if valid {
            outer_seen.iter_mut().zip(seen).for_each(|(outer, own)| *outer |= own);
        }
        Ok(valid)
    }

    /// Visits without reporting faults.
    fn holds(&mut self, id: NodeId, value: &Value, seen: &mut [bool]) -> Verdict {
        let was_on = mem::take(&mut self.report.is_on);
        let verdict = self.visit(id, value, seen);
        self.report.is_on = was_on;
        verdict
    }

    fn visit_member(&mut self, id: NodeId, name: &dyn Display, member: &Value) -> Verdict {
        let outer = self.report.enter(name);
        let verdict = self.visit(id, member, &mut []);
        self.report.place.truncate(outer);
        verdict
    }

    /// Whether references have led back to the same subschema for the same value, which fails it.
    fn is_cycle(&mut self, id: NodeId, value: &Value) -> bool {
        let mut same_value = self.scope.iter().rev().take_while(|(_, v)| ptr::eq(*v, value));
        let is_cycle = same_value.any(|(outer, _)| *outer == id);
        if is_cycle {
            self.scope_uses += 1;
            self.report.fault("the references of the schema form a cycle");
        }
        is_cycle
    }

    /// Whether the rest of a check can be skipped, given its verdict so far.
    fn is_settled(&self, valid: bool) -> bool {
        !valid && !self.report.wants_more()
    }

    fn apply_all(&mut self, node: &Node, value: &Value, seen: &mut [bool]) -> Verdict {
        // Tags come first, so that the wrong branch of a union fails before it descends.
        if !self.report.is_on && self.wrong_tag(node, value)?.is_some() {
            return Ok(false);
        }
        let (start, mut valid) = (self.report.mark(), true);
        for rule in &node.rules {
            valid &= self.apply(rule, value, seen)?;
            if self.is_settled(valid) || !valid && self.is_wrong_type(rule, value) {
                break;
            }
        }
        // The root's faults need no heading.
        if !valid && self.depth > 1 {
            self.report.group(start, ErrorKind::Group);
        }
        Ok(valid)
    }

    fn apply(&mut self, rule: &Rule, value: &Value, seen: &mut [bool]) -> Verdict {
        match (rule, value) {
            (Rule::Assert(assertion), _) => self.assert(*assertion, value),
            (Rule::Pattern(pattern), Value::String(text)) => self.pattern(pattern, text),
            (Rule::Ref(target), _) => self.follow(*target, value, seen),
            (Rule::DynamicRef { fallback, targets }, _) => {
                let target = self.dynamic_target(targets).unwrap_or(*fallback);
                self.follow(target, value, seen)
            }
            (Rule::Properties(rule), Value::Object(object)) => self.properties(rule, object, seen),
            (Rule::PropertyNames(id), Value::Object(object)) => self.property_names(*id, object),
            (Rule::IfPresent(name, id), Value::Object(object)) if object.contains_key(name) => {
                self.visit(*id, value, seen)
            }
            (Rule::Items(rule), Value::Array(items)) => self.items(rule, items, seen),
            (Rule::Contains(rule), Value::Array(items)) => self.contains(rule, items, seen),
            (Rule::Not(id), _) => self.not(*id, value),
            (Rule::AllOf(parts), _) => self.all_of(parts, value, seen),
            (Rule::AnyOf(branches), _) => self.any_of(branches, value, seen),
            (Rule::OneOf(branches), _) => self.one_of(branches, value, seen),
            (Rule::If { condition, then, otherwise }, _) => {
                let next = if self.holds(*condition, value, seen)? { then } else { otherwise };
                next.map_or(Ok(true), |id| self.visit(id, value, seen))
            }
            (Rule::UnevaluatedProperties(id), Value::Object(object)) => {
                self.unevaluated(*id, object.iter(), seen)
            }
            (Rule::UnevaluatedItems(id), Value::Array(items)) => {
                self.unevaluated(*id, items.iter().enumerate(), seen)
            }
            _ => Ok(true),
        }
    }

    fn assert(&mut self, assertion: SchemaIndex, value: &Value) -> Verdict {
        // Some assertions, such as a pattern or `uniqueItems`, read the whole value.
        self.work.spend(value.as_str().map_or(member_count(value), str::len) / 64)?;
        let verdict = self.graph.assertions.validate(value, assertion);
        Ok(verdict.map_err(|error| self.report.add_causes(&error)).is_ok())
    }

    fn pattern(&mut self, pattern: &Backtracking, text: &str) -> Verdict {
        Ok(pattern.is_match(text, &mut self.work)?
            || self.report.fault(ErrorKind::Pattern { got: text.into(), want: &pattern.source }))
    }

    fn follow(&mut self, target: NodeId, value: &Value, seen: &mut [bool]) -> Verdict {
        // A kept verdict tells neither the faults nor which members were evaluated.
        match self.verdicts.get(&(target, value)) {
            Some(true) if seen.is_empty() => return Ok(true),
            Some(false) if !self.report.wants_more() => return Ok(false),
            _ => {}
        }
        let (steps, scope_uses) = (self.work.done, self.scope_uses);
        let valid = self.visit(target, value, seen)?;
        if self.work.done - steps >= STEPS_WORTH_KEEPING && self.scope_uses == scope_uses {
            self.verdicts.insert((target, value), valid);
        }
        Ok(valid)
    }

    fn dynamic_target(&mut self, targets: &HashMap<ResourceId, Option<NodeId>>) -> Option<NodeId> {
        self.scope_uses += 1;
        self.scope.iter().find_map(|&(outer, _)| {
            targets.get(&self.graph.nodes[outer].resource).map(|target| target.unwrap_or(outer))
        })
    }
}

fn member_count(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.len(),
        Value::Object(members) => members.len(),
        _ => 0,
    }
}

/// The rules that combine subschemas, and the tags that tell a union's branches apart.
impl<'g> Run<'g> {
    fn not(&mut self, id: NodeId, value: &Value) -> Verdict {
        Ok(!self.holds(id, value, &mut [])? || self.report.fault(ErrorKind::Not))
    }

    fn all_of(&mut self, parts: &[NodeId], value: &Value, seen: &mut [bool]) -> Verdict {
        let (start, mut valid) = (self.report.mark(), true);
        for part in parts {
            valid &= self.visit(*part, value, seen)?;
            if self.is_settled(valid) {
                break;
            }
        }
        self.report.group(start, ErrorKind::AllOf);
        Ok(valid)
    }

    fn any_of(&mut self, branches: &[NodeId], value: &Value, seen: &mut [bool]) -> Verdict {
        let mut valid = false;
        for branch in branches {
            valid |= self.holds(*branch, value, seen)?;
            // A later branch that holds may still evaluate more members.
            if valid && !seen.contains(&false) {
                break;
            }
        }
        if valid { Ok(true) } else { self.explain_union(branches, value, false) }
    }

    fn one_of(&mut self, branches: &[NodeId], value: &Value, seen: &mut [bool]) -> Verdict {
        let mut matched = None;
        for (position, branch) in branches.iter().enumerate() {
            if self.holds(*branch, value, seen)?
                && let Some(earlier) = matched.replace(position)
            {
                return Ok(self.report.fault(ErrorKind::OneOf(Some((earlier, position)))));
            }
        }
        if matched.is_some() { Ok(true) } else { self.explain_union(branches, value, true) }
    }

    /// Reports why no branch holds. If tags tell which branches the value meant, the faults of the
    /// others would only bury theirs, and are left out.
    fn explain_union(&mut self, branches: &[NodeId], value: &Value, is_one_of: bool) -> Verdict {
        if !self.report.wants_more() {
            return Ok(false);
        }
        let (mut meant, mut wrong_tags) = (Vec::new(), Vec::new());
        for &branch in branches {
            let chain = self.through_references(branch);
            if chain.iter().flat_map(|node| &node.rules).any(|r| self.is_wrong_type(r, value)) {
                continue;
            }
            let tags = chain.into_iter().find_map(|node| self.wrong_tag(node, value).transpose());
            match tags.transpose()? {
                Some(tag) => wrong_tags.push(tag),
                None => meant.push(branch),
            }
        }
        let start = self.report.mark();
        for branch in if wrong_tags.is_empty() { branches } else { &meant } {
            self.visit(*branch, value, &mut [])?;
        }
        for (name, id) in wrong_tags.into_iter().filter(|_| meant.is_empty()) {
            self.visit_member(*id, name, &value[name])?;
        }
        self.report.group(start, if is_one_of { ErrorKind::OneOf(None) } else { ErrorKind::AnyOf });
        Ok(false)
    }

    /// A subschema, and those that it refers to in turn.
    fn through_references(&self, id: NodeId) -> Vec<&'g Node> {
        let nodes = &self.graph.nodes;
        let target = |rule: &Rule| if let Rule::Ref(id) = rule { Some(&nodes[*id]) } else { None };
        std::iter::successors(Some(&nodes[id]), |node| node.rules.iter().find_map(target))
            .take(MAX_HOPS)
            .collect()
    }

    fn wrong_tag<'n>(
        &mut self,
        node: &'n Node,
        value: &Value,
    ) -> Result<Option<&'n (String, NodeId)>, TooComplex> {
        for tag @ (name, id) in &node.tags {
            // Only a plain value is cheap enough to check twice.
            if let Some(member) = value.get(name).filter(|member| member_count(member) == 0)
                && !self.holds(*id, member, &mut [])?
            {
                return Ok(Some(tag));
            }
        }
        Ok(None)
    }

    /// Whether the value fails the rule's `type`, `const` or `enum`, so that its other faults
    /// are of no interest.
    fn is_wrong_type(&self, rule: &Rule, value: &Value) -> bool {
        use ErrorKind::{Const, Enum, Type};
        let Rule::Assert(assertion) = rule else { return false };
        self.graph.assertions.validate(value, *assertion).is_err_and(|error| {
            error.causes.iter().any(|c| matches!(c.kind, Type { .. } | Const { .. } | Enum { .. }))
        })
    }
}

/// The rules for the members of objects and arrays.
impl Run<'_> {
    fn properties(
        &mut self,
        rule: &Properties,
        object: &Map<String, Value>,
        seen: &mut [bool],
    ) -> Verdict {
        self.work.spend(object.len() / 8)?;
        let (mut valid, mut forbidden) = (true, Vec::new());
        for (position, (name, member)) in object.iter().enumerate() {
            let named = rule.named.get(name).copied();
            let mut schemas = self.matching_patterns(rule, name)?;
            match rule.rest {
                _ if named.is_some() || !schemas.is_empty() => {}
                Rest::Unchecked => continue,
                Rest::Forbidden => forbidden.push(name.into()),
                Rest::Schema(rest) => schemas.push(rest),
            }
            set(seen, position);
            for id in named.into_iter().chain(schemas) {
                valid &= self.visit_member(id, name, member)?;
            }
            if self.is_settled(valid && forbidden.is_empty()) {
                return Ok(false);
            }
        }
        let is_closed = forbidden.is_empty()
            || self.report.fault(ErrorKind::AdditionalProperties { got: forbidden });
        Ok(valid && is_closed)
    }

    fn matching_patterns(
        &mut self,
        rule: &Properties,
        name: &str,
    ) -> Result<Vec<NodeId>, TooComplex> {
        let mut schemas = Vec::new();
        for (pattern, id) in &rule.patterns {
            self.work.spend(1)?;
            let matches = match pattern {
                Pattern::Linear(assertion) => {
                    self.graph.assertions.validate(&name.into(), *assertion).is_ok()
                }
                Pattern::Backtracking(pattern) => pattern.is_match(name, &mut self.work)?,
            };
            schemas.extend(matches.then_some(*id));
        }
        Ok(schemas)
    }

    fn property_names(&mut self, id: NodeId, object: &Map<String, Value>) -> Verdict {
        let mut valid = true;
        for name in object.keys() {
            // Each name is a value of its own, whose address the next name will have too.
            let outer = (mem::take(&mut self.verdicts), mem::take(&mut self.scope));
            let start = self.report.mark();
            valid &= self.visit(id, &name.as_str().into(), &mut [])?;
            self.report.head(start, ErrorKind::PropertyName { prop: name.clone() });
            (self.verdicts, self.scope) = outer;
            if self.is_settled(valid) {
                break;
            }
        }
        Ok(valid)
    }

    fn items(&mut self, rule: &Items, items: &[Value], seen: &mut [bool]) -> Verdict {
        let mut valid = true;
        for (position, item) in items.iter().enumerate() {
            let id = match (rule.first.get(position), rule.rest) {
                (Some(&id), _) | (None, Rest::Schema(id)) => id,
                (None, Rest::Unchecked) => break,
                (None, Rest::Forbidden) => {
                    let got = items.len() - position;
                    return Ok(self.report.fault(ErrorKind::AdditionalItems { got }));
                }
            };
            set(seen, position);
            valid &= self.visit_member(id, &position, item)?;
            if self.is_settled(valid) {
                break;
            }
        }
        Ok(valid)
    }

    fn contains(&mut self, rule: &Contains, items: &[Value], seen: &mut [bool]) -> Verdict {
        let mut got = Vec::new();
        for (position, item) in items.iter().enumerate() {
            if self.holds(rule.schema, item, &mut [])? {
                got.push(position);
            }
        }
        got.iter().filter(|_| rule.evaluates).for_each(|position| set(seen, *position));
        let fault = match (rule.min, rule.max) {
            (None, _) if got.is_empty() => ErrorKind::Contains,
            (Some(want), _) if got.len() < want => ErrorKind::MinContains { got, want },
            (_, Some(want)) if got.len() > want => {
                return Ok(self.report.fault(ErrorKind::MaxContains { got, want }));
            }
            _ => return Ok(true),
        };
        let start = self.report.mark();
        for (position, item) in items.iter().enumerate() {
            if self.report.wants_more() {
                self.visit_member(rule.schema, &position, item)?;
            }
        }
        if self.report.mark() == start {
            return Ok(self.report.fault(fault));
        }
        self.report.head(start, fault);
        Ok(false)
    }

    fn unevaluated<'v>(
        &mut self,
        id: NodeId,
        members: impl Iterator<Item = (impl Display, &'v Value)>,
        seen: &mut [bool],
    ) -> Verdict {
        let mut valid = true;
        for ((name, member), seen) in members.zip(seen) {
            if !mem::replace(seen, true) && !self.is_settled(valid) {
                valid &= self.visit_member(id, &name, member)?;
            }
        }
        Ok(valid)
    }
}

fn set(seen: &mut [bool], position: usize) {
    if let Some(flag) = seen.get_mut(position) {
        *flag = true;
    }
}

/// The steps that any check may take. A step is about one subschema applied to one value.
const BASE_STEPS: u64 = 1_000_000;
const STEPS_PER_VALUE: u64 = 1000;
const STEPS_PER_TEXT_BYTE: u64 = 100;

/// A check passed one of its bounds, so the value is neither valid nor invalid.
#[derive(Debug)]
pub(super) struct TooComplex;

/// The bound on the work of one check.
pub(super) struct Work {
    pub(super) done: u64,
    limit: u64,
}

impl Work {
    fn allowed_for(value: &Value) -> Self {
        Self { done: 0, limit: BASE_STEPS + allowance(value) }
    }

    pub(super) fn spend(&mut self, steps: usize) -> Result<(), TooComplex> {
        self.done = self.done.saturating_add(steps as u64);
        if self.done > self.limit { Err(TooComplex) } else { Ok(()) }
    }
}

fn allowance(value: &Value) -> u64 {
    STEPS_PER_VALUE
        + match value {
            Value::String(text) => text.len() as u64 * STEPS_PER_TEXT_BYTE,
            Value::Array(items) => items.iter().map(allowance).sum(),
            Value::Object(members) => members.values().map(allowance).sum(),
            _ => 0,
        }
}
