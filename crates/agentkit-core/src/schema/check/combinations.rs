//! The rules that combine subschemas, and the tags that tell a union's branches apart.

use boon::ErrorKind;
use serde_json::Value;

use super::{
    rules::{Node, NodeId, Rule},
    run::{Run, Verdict, member_count},
    work::TooComplex,
};

/// How many references are followed to find the tags and the type of a union's branch.
const MAX_HOPS: usize = 8;

impl<'g> Run<'g> {
    pub(super) fn not(&mut self, id: NodeId, value: &Value) -> Verdict {
        Ok(!self.holds(id, value, &mut [])? || self.report.fault(ErrorKind::Not))
    }

    pub(super) fn all_of(&mut self, parts: &[NodeId], value: &Value, seen: &mut [bool]) -> Verdict {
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

    pub(super) fn any_of(
        &mut self,
        branches: &[NodeId],
        value: &Value,
        seen: &mut [bool],
    ) -> Verdict {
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

    pub(super) fn one_of(
        &mut self,
        branches: &[NodeId],
        value: &Value,
        seen: &mut [bool],
    ) -> Verdict {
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

    pub(super) fn wrong_tag<'n>(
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
    pub(super) fn is_wrong_type(&self, rule: &Rule, value: &Value) -> bool {
        use ErrorKind::{Const, Enum, Type};
        let Rule::Assert(assertion) = rule else { return false };
        self.graph.assertions.validate(value, *assertion).is_err_and(|error| {
            error.causes.iter().any(|c| matches!(c.kind, Type { .. } | Const { .. } | Enum { .. }))
        })
    }
}
