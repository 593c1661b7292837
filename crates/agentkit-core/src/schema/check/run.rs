//! Applies a [`Graph`] to a value.
//!
//! `seen` has a flag for each member of the present object or array, set once a rule has evaluated
//! that member. It is empty unless an `unevaluatedProperties` or `unevaluatedItems` needs it.

use std::{collections::HashMap, fmt::Display, mem, ptr};

use boon::{ErrorKind, SchemaIndex};
use serde_json::Value;

use super::{
    index::ResourceId,
    pattern::Backtracking,
    report::Report,
    rules::{Graph, Node, NodeId, ROOT, Rule},
    work::{TooComplex, Work},
};

/// The most subschemas that may apply within one another, which bounds the stack.
const MAX_DEPTH: usize = 1024;
/// A verdict that took fewer steps is cheaper to find again than to keep.
const STEPS_WORTH_KEEPING: u64 = 32;

pub(super) type Verdict = Result<bool, TooComplex>;
/// A subschema and a value, which is known by its address.
type Visit = (NodeId, *const Value);

pub(super) struct Run<'g> {
    pub(super) graph: &'g Graph,
    pub(super) work: Work,
    pub(super) report: Report,
    /// The visits that have begun and not ended, the outermost first.
    pub(super) scope: Vec<Visit>,
    depth: usize,
    /// The verdicts on the targets of references. They keep a recursive union from checking each
    /// level of a value once for every branch above it.
    pub(super) verdicts: HashMap<Visit, bool>,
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

    pub(super) fn visit(&mut self, id: NodeId, value: &Value, outer_seen: &mut [bool]) -> Verdict {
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
    pub(super) fn holds(&mut self, id: NodeId, value: &Value, seen: &mut [bool]) -> Verdict {
        let was_on = mem::take(&mut self.report.is_on);
        let verdict = self.visit(id, value, seen);
        self.report.is_on = was_on;
        verdict
    }

    pub(super) fn visit_member(
        &mut self,
        id: NodeId,
        name: &dyn Display,
        member: &Value,
    ) -> Verdict {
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
    pub(super) fn is_settled(&self, valid: bool) -> bool {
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

pub(super) fn member_count(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.len(),
        Value::Object(members) => members.len(),
        _ => 0,
    }
}
