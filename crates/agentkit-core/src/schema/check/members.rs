//! The rules for the members of objects and arrays.

use std::{fmt::Display, mem};

use boon::ErrorKind;
use serde_json::{Map, Value};

use super::{
    rules::{Contains, Items, NodeId, Pattern, Properties, Rest},
    run::{Run, Verdict},
    work::TooComplex,
};

impl Run<'_> {
    pub(super) fn properties(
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

    pub(super) fn property_names(&mut self, id: NodeId, object: &Map<String, Value>) -> Verdict {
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

    pub(super) fn items(&mut self, rule: &Items, items: &[Value], seen: &mut [bool]) -> Verdict {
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

    pub(super) fn contains(
        &mut self,
        rule: &Contains,
        items: &[Value],
        seen: &mut [bool],
    ) -> Verdict {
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

    pub(super) fn unevaluated<'v>(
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
