//! Renders a model's Markdown as HTML that is safe to put into the page.

use pulldown_cmark::{Event, LinkType, Options, Parser, Tag, TagEnd, html};

/// HTML in the text stays text. An image becomes a link, since loading it would tell its host
/// whatever a prompt injection has put into the URL.
pub(crate) fn to_html(markdown: &str) -> String {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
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
    html::push_html(&mut page, events);
    // Every `<` of the text is escaped, so these match only tags. The page's policy allows no
    // `style` attribute.
    page.replace("<a href", "<a target=\"_blank\" rel=\"noopener noreferrer\" href")
        .replace("<th style=\"text-align: ", "<th class=\"")
        .replace("<td style=\"text-align: ", "<td class=\"")
}

fn is_safe(url: &str) -> bool {
    let url = url.to_ascii_lowercase();
    ["https://", "http://", "mailto:"].iter().any(|scheme| url.starts_with(scheme))
}
