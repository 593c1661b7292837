//! Hooks of one method, made of closures. An async closure takes its values and returns the one
//! that it changes, because a future that borrows them could not be sent between threads.

use async_trait::async_trait;

use super::{
    Hook, Verdict, step::ApprovalRequest, step::ModelStep, step::ToolOffer, step::TurnContext,
};
use crate::data::{approval::Decision, error::Result, message::ToolResult};
use crate::provider::Reply;
use crate::tool::context::ToolContext;

/// A hook that only has [`Hook::before_model`]. The closure returns the step.
pub fn before_model<F>(
    prepare: impl Fn(ModelStep, TurnContext) -> F + Send + Sync + 'static,
) -> impl Hook
where
    F: Future<Output = Result<ModelStep>> + Send + 'static,
{
    BeforeModel(prepare)
}

/// A hook that only has [`Hook::tools`].
pub fn tools(choose: impl Fn(&mut ToolOffer, &TurnContext) + Send + Sync + 'static) -> impl Hook {
    Tools(choose)
}

/// A hook that only has [`Hook::after_model`].
pub fn after_model<F>(judge: impl Fn(Reply, TurnContext) -> F + Send + Sync + 'static) -> impl Hook
where
    F: Future<Output = Result<Verdict>> + Send + 'static,
{
    AfterModel(judge)
}

/// A hook that only has [`Hook::before_tool`]: an approver that can fail.
pub fn before_tool<F>(review: impl Fn(ApprovalRequest) -> F + Send + Sync + 'static) -> impl Hook
where
    F: Future<Output = Result<Decision>> + Send + 'static,
{
    BeforeTool(review)
}

/// A hook that only has [`Hook::after_tool`]. The closure returns the result.
/// Tools' progress notes are then dropped; to keep them, implement [`Hook::edit_progress`] beside it.
pub fn after_tool<F>(
    rewrite: impl Fn(ApprovalRequest, ToolResult) -> F + Send + Sync + 'static,
) -> impl Hook
where
    F: Future<Output = Result<ToolResult>> + Send + 'static,
{
    AfterTool(rewrite)
}

/// A hook that only has [`Hook::edit_progress`].
pub fn edit_progress(
    edit: impl Fn(&mut String, &ToolContext) + Send + Sync + 'static,
) -> impl Hook {
    EditProgress(edit)
}

struct BeforeModel<C>(C);
struct Tools<C>(C);
struct AfterModel<C>(C);
struct BeforeTool<C>(C);
struct AfterTool<C>(C);
struct EditProgress<C>(C);

#[async_trait]
impl<C, F> Hook for BeforeModel<C>
where
    C: Fn(ModelStep, TurnContext) -> F + Send + Sync + 'static,
    F: Future<Output = Result<ModelStep>> + Send + 'static,
{
    async fn before_model(&self, step: &mut ModelStep, turn: &TurnContext) -> Result<()> {
        *step = self.0(std::mem::take(step), turn.clone()).await?;
        Ok(())
    }
}

#[async_trait]
impl<C: Fn(&mut ToolOffer, &TurnContext) + Send + Sync + 'static> Hook for Tools<C> {
    async fn tools(&self, offer: &mut ToolOffer, turn: &TurnContext) -> Result<()> {
        self.0(offer, turn);
        Ok(())
    }
}

#[async_trait]
impl<C, F> Hook for AfterModel<C>
where
    C: Fn(Reply, TurnContext) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Verdict>> + Send + 'static,
{
    async fn after_model(&self, reply: &Reply, turn: &TurnContext) -> Result<Verdict> {
        self.0(reply.clone(), turn.clone()).await
    }
}

#[async_trait]
impl<C, F> Hook for BeforeTool<C>
where
    C: Fn(ApprovalRequest) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Decision>> + Send + 'static,
{
    async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
        self.0(call.clone()).await
    }
}

#[async_trait]
impl<C, F> Hook for AfterTool<C>
where
    C: Fn(ApprovalRequest, ToolResult) -> F + Send + Sync + 'static,
    F: Future<Output = Result<ToolResult>> + Send + 'static,
{
    async fn after_tool(&self, call: &ApprovalRequest, result: &mut ToolResult) -> Result<()> {
        let taken = std::mem::replace(result, ToolResult::new(&call.tool_use, []));
        *result = self.0(call.clone(), taken).await?;
        Ok(())
    }
}

impl<C: Fn(&mut String, &ToolContext) + Send + Sync + 'static> Hook for EditProgress<C> {
    fn edit_progress(&self, text: &mut String, context: &ToolContext) {
        self.0(text, context);
    }
}
