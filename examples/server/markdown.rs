//! Renders a model's Markdown as HTML that is safe to put into the page.

use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd, html};

/// HTML in the text stays text. An image becomes a link, since loading it would tell its host
/// whatever a prompt injection has put into the URL.
pub(crate) fn to_html(markdown: &str) -> String {
    let options = Options::ENABLE_TABLES
        | Options::ENABLE_STRIKETHROUGH
        | Options::ENABLE_TASKLISTS
        | Options::ENABLE_FOOTNOTES;
    // For each open link or image, whether it is written as a link. Links cannot nest.
    let (mut open, mut is_in_link) = (Vec::new(), false);
    let events = Parser::new_ext(markdown, options).filter_map(|event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
        Event::Start(Tag::HtmlBlock) => Some(Event::Html("<p class=\"markup\">".into())),
        Event::End(TagEnd::HtmlBlock) => Some(Event::Html("</p>".into())),
        Event::SoftBreak => Some(Event::HardBreak),
        Event::Start(
            Tag::Link { link_type, dest_url, title, id }
            | Tag::Image { link_type, dest_url, title, id },
        ) => {
            let is_link = !is_in_link && (link_type == LinkType::Email || is_safe(&dest_url));
            open.push(is_link);
            is_in_link |= is_link;
            is_link.then_some(Event::Start(Tag::Link { link_type, dest_url, title, id }))
        }
        Event::End(TagEnd::Link | TagEnd::Image) => {
            open.pop().filter(|is_link| *is_link).map(|_| {
                is_in_link = false;
                Event::End(TagEnd::Link)
            })
        }
        other => Some(other),
    });
    let mut page = String::new();
    html::push_html(&mut page, events.flat_map(without_ids));
    // Every `<` of the text is escaped, so these match only tags. The page's policy allows no
    // `style` attribute.
    page.replace("<a href", "<a target=\"_blank\" rel=\"noopener noreferrer\" href")
        .replace("<th style=\"text-align: ", "<th class=\"")
        .replace("<td style=\"text-align: ", "<td class=\"")
}

/// Writes footnotes with no `id`, since the model chooses their names and the page has ids of its own.
fn without_ids(event: Event<'_>) -> Vec<Event<'_>> {
    let markup = |text: &'static str| Event::InlineHtml(text.into());
    match event {
        Event::FootnoteReference(name) => {
            vec![markup("<sup>"), Event::Text(name), markup("</sup>")]
        }
        Event::Start(Tag::FootnoteDefinition(name)) => {
            vec![markup("<div class=\"footnote\"><sup>"), Event::Text(name), markup("</sup>")]
        }
        Event::End(TagEnd::FootnoteDefinition) => vec![markup("</div>")],
        other => vec![other],
    }
}

fn is_safe(url: &str) -> bool {
    let url = url.to_ascii_lowercase();
    ["https://", "http://", "mailto:"].iter().any(|scheme| url.starts_with(scheme))
}
