//! Encodes a session's turns as `session/update` notifications.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use agent_client_protocol::v1::schema::{
    self, ContentBlock, ContentChunk, Diff, ResourceLink, SessionId, SessionNotification,
    SessionUpdate, ToolCall, ToolCallContent, ToolCallLocation, ToolCallStatus, ToolCallUpdate,
    ToolCallUpdateFields, ToolKind,
};

use super::{Editor, content};
use crate::ui::{
    conversation::{Turn, turn_name},
    update::{Encoder, Progress, Question, Update, input, nested_call_id},
};
use crate::{CallKind, Change, Event, Preview, Source, StopReason, ToolResult, ToolUse};

/// A call that the editor shows, and that has no result yet.
#[derive(Default)]
struct OpenCall {
    progress: Progress,
    /// Whether its content is a diff, which says more than its result does.
    has_diff: bool,
}

pub(super) struct Updates {
    pub(super) editor: Editor,
    pub(super) turn_id: u64,
    /// The call to ask permission for.
    pub(super) question: Option<ToolCallUpdate>,
    /// Why the turn has ended, unless it is only suspended.
    pub(super) stop_reason: Option<schema::StopReason>,
    session_id: SessionId,
    root: PathBuf,
    open_calls: HashMap<String, OpenCall>,
    /// How many of the sub-agents' calls have ended under each id, which a model may use again.
    ended_nested: HashMap<String, usize>,
}

impl Updates {
    pub(super) fn new(editor: Editor, session_id: &str, root: &Path) -> Self {
        Self {
            editor,
            turn_id: 0,
            question: None,
            stop_reason: None,
            session_id: session_id.to_owned().into(),
            root: root.into(),
            open_calls: HashMap::new(),
            ended_nested: HashMap::new(),
        }
    }

    fn send(&self, update: SessionUpdate) {
        // It fails only once the connection has ended, which stops the turn.
        let _ = self
            .editor
            .send_notification(SessionNotification::new(self.session_id.clone(), update));
    }

    fn say(&self, content: impl Into<ContentBlock>) {
        self.send(SessionUpdate::AgentMessageChunk(ContentChunk::new(content.into())));
    }

    /// Shows a remark of our own in the answer.
    pub(super) fn note(&self, text: &str) {
        self.say(format!("\n\n*{text}*\n\n"));
    }

    /// The protocol has no citations, so a source follows its reply as a link, or else by its title.
    fn cite(&self, Source { title, url, .. }: &Source) {
        // An editor may write the link as Markdown, in which a web page's title could make another.
        let plain =
            |text: &String| text.replace(|c: char| c.is_control() || "[]<>\\`*".contains(c), " ");
        match (url, title.as_ref().or(url.as_ref()).map(plain)) {
            (Some(url), Some(name)) => {
                let url = [(' ', "%20"), ('(', "%28"), (')', "%29")]
                    .iter()
                    .fold(url.clone(), |url, (raw, escaped)| url.replace(*raw, escaped));
                self.say("\n\n");
                self.say(ContentBlock::ResourceLink(ResourceLink::new(name, url)));
            }
            (_, Some(name)) => self.note(&format!("Source: {}", name.trim())),
            _ => {}
        }
    }

    /// Shows a stored turn's prompt, with its files as links.
    pub(super) fn prompt(&mut self, turn: &Turn) {
        self.turn_id = turn.id.unwrap_or(0);
        for (at, block) in turn.prompt.content.iter().enumerate() {
            let content = match turn.label.files.get(&at) {
                Some(Some(uri)) => {
                    let name = uri.rsplit('/').next().unwrap_or(uri);
                    Some(ContentBlock::ResourceLink(ResourceLink::new(name, uri)))
                }
                _ => block.as_text().map(Into::into).or_else(|| content::image(block)),
            };
            if let Some(content) = content {
                self.send(SessionUpdate::UserMessageChunk(ContentChunk::new(content)));
            }
        }
    }

    /// An editor would show these calls as running for ever.
    pub(super) fn fail_open_calls(&mut self) {
        for call in std::mem::take(&mut self.open_calls).into_keys() {
            self.change(&call, ToolCallUpdateFields::new().status(ToolCallStatus::Failed));
        }
    }

    fn change(&self, call: &str, fields: ToolCallUpdateFields) {
        self.send(SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(call.to_owned(), fields)));
    }

    /// Shows the call, unless it is shown.
    fn open(&mut self, call: &str, tool_use: &ToolUse) {
        if !self.open_calls.contains_key(call) {
            self.open_calls.insert(call.into(), OpenCall::default());
            let shown = ToolCall::new(call.to_owned(), &tool_use.name).name(tool_use.name.clone());
            self.send(SessionUpdate::ToolCall(shown.raw_input(input(tool_use))));
        }
    }

    /// The input that will run, and what its tool says of it.
    fn describe(
        &mut self,
        call: &str,
        tool_use: &ToolUse,
        preview: Option<&Preview>,
    ) -> ToolCallUpdateFields {
        self.open(call, tool_use);
        let fields = ToolCallUpdateFields::new().raw_input(input(tool_use));
        let Some(preview) = preview else { return fields.title(tool_use.name.clone()) };
        let kind = match preview.kind {
            CallKind::Read => ToolKind::Read,
            CallKind::Edit => ToolKind::Edit,
            CallKind::Search => ToolKind::Search,
            CallKind::Execute => ToolKind::Execute,
            _ => ToolKind::Other,
        };
        let diff = |change: &Change| {
            // The workspace need not be the editor's folder.
            let path = preview.paths.iter().find(|path| path.ends_with(&change.path));
            let own = self.root.join(&change.path);
            let path = path.filter(|_| !preview.paths.contains(&own)).cloned().unwrap_or(own);
            ToolCallContent::from(Diff::new(path, &change.after).old_text(change.before.clone()))
        };
        let diffs: Vec<_> = preview.changes.iter().map(diff).collect();
        self.open_calls.entry(call.into()).or_default().has_diff = !diffs.is_empty();
        let locations: Vec<_> = preview.paths.iter().map(ToolCallLocation::new).collect();
        fields.title(preview.title.clone()).kind(kind).locations(locations).content(diffs)
    }

    fn start(&mut self, call: &str, tool_use: &ToolUse, preview: Option<&Preview>) {
        let fields = self.describe(call, tool_use, preview);
        self.change(call, fields.status(ToolCallStatus::InProgress));
    }

    fn progress(&mut self, call: &str, more: &str) {
        let open = self.open_calls.get_mut(call).filter(|open| !open.has_diff);
        if let Some(text) = open.and_then(|open| open.progress.push(more)) {
            let content = vec![content::fenced(text).into()];
            self.change(call, ToolCallUpdateFields::new().content(content));
        }
    }

    fn result(&mut self, call: &str, result: &ToolResult) {
        let Some(open) = self.open_calls.remove(call) else { return };
        let status =
            if result.is_error { ToolCallStatus::Failed } else { ToolCallStatus::Completed };
        let blocks = result.content.iter().filter_map(|block| {
            let text = block.as_text().filter(|text| !text.is_empty());
            text.map(content::fenced).or_else(|| content::image(block))
        });
        let content =
            (result.is_error || !open.has_diff).then(|| blocks.map(Into::into).collect::<Vec<_>>());
        self.change(call, ToolCallUpdateFields::new().status(status).content(content));
    }

    /// The id of a sub-agent's open call, without and with the suffix for a repeat.
    fn nested_id(&self, agent_path: &[String], models_id: &str) -> (String, String) {
        let base = nested_call_id(&turn_name(self.turn_id), agent_path, models_id);
        let id = self.ended_nested.get(&base).map_or(base.clone(), |uses| format!("{base}~{uses}"));
        (base, id)
    }

    /// A sub-agent's calls are shown as the turn's own are, and its text as its caller's progress.
    fn nested(&mut self, call: &str, path: &[String], event: &Event) {
        match event {
            Event::MessageStop { message, .. } if !message.text().is_empty() => {
                self.progress(call, &format!("{}\n", message.text()));
            }
            Event::ToolStart { tool_use, preview, .. } => {
                self.start(&self.nested_id(path, &tool_use.id).1, tool_use, preview.as_deref());
            }
            Event::ToolProgress { tool_use_id, text, .. } => {
                self.progress(&self.nested_id(path, tool_use_id).1, text);
            }
            Event::ToolResult { tool_result, .. } => {
                let (base, id) = self.nested_id(path, &tool_result.tool_use_id);
                *self.ended_nested.entry(base).or_default() += 1;
                self.result(&id, tool_result);
            }
            _ => {}
        }
    }

    fn ask(&mut self, Question { call, tool_use, preview, agent_path, .. }: Question<'_>) {
        let call = call.map_or_else(|| self.nested_id(agent_path, &tool_use.id).1, Into::into);
        let mut fields = self.describe(&call, tool_use, preview);
        // A title can leave things out, and an editor need not show the raw input.
        let content = fields.content.get_or_insert_default();
        if content.is_empty() {
            content.push(content::fenced(&format!("{:#}", input(tool_use))).into());
        }
        self.question = Some(ToolCallUpdate::new(call, fields));
    }

    fn end(&mut self, reason: &StopReason) {
        self.fail_open_calls();
        self.stop_reason = Some(match reason.as_str() {
            "max_tokens" | "model_context_window_exceeded" => schema::StopReason::MaxTokens,
            "refusal" => schema::StopReason::Refusal,
            "cancelled" => schema::StopReason::Cancelled,
            _ => schema::StopReason::EndTurn,
        });
    }
}

impl Encoder for Updates {
    fn update(&mut self, update: Update<'_>) {
        match update {
            Update::Text(text) => self.say(text),
            Update::Reasoning(text) => {
                self.send(SessionUpdate::AgentThoughtChunk(ContentChunk::new(text.into())));
            }
            Update::Sources(cited) => cited.iter().for_each(|cited| self.cite(&cited.source)),
            // The protocol cannot take text back.
            Update::Discard => self.note("The reply was cut off, and begins again."),
            Update::Call { call, tool_use } => self.open(call, tool_use),
            Update::Start { call, tool_use, preview } => self.start(call, tool_use, preview),
            Update::Progress { call, text } => self.progress(call, text),
            Update::Nested { call, agent_path, event } => self.nested(call, agent_path, event),
            Update::Result { call, result } => self.result(call, result),
            Update::Input(message) => {
                self.send(SessionUpdate::UserMessageChunk(ContentChunk::new(
                    message.text().into(),
                )));
            }
            Update::Question(question) if question.is_approval => self.ask(question),
            Update::End { stop_reason: Some(reason), .. } => self.end(reason),
            _ => {}
        }
    }
}
