//! The results as bars. Rates differ ten-thousandfold between cases, so each case has a scale of its own.

use super::targets::{GROUPS, Group, IMPLEMENTATIONS};
use super::{Results, rounded};

const MARGIN: usize = 16;
const COLUMN_WIDTH: usize = 480;
const CASE_WIDTH: usize = 96;
const LONGEST_BAR: f64 = 180.0;
const ROW: usize = 15;
const GAP: usize = 8;
const NOTE: &str = "Medians; each case has its own scale. Posting rates are the GPU's cost against a model NIC, not a \
                    network's rate.";

pub fn render(results: &Results) -> String {
    let (mut body, mut bottoms) = (String::new(), [MARGIN; 2]);
    for group in GROUPS {
        if let Some(column) = group.column {
            body += &panel(results, group, MARGIN + column * COLUMN_WIDTH, &mut bottoms[column]);
        }
    }
    let (width, note) = (2 * COLUMN_WIDTH + MARGIN, bottoms[0].max(bottoms[1]));
    let height = note + MARGIN;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">
<title>peal beside its peers</title>
<rect width="{width}" height="{height}" fill="#fff"/>
{body}<text x="{MARGIN}" y="{note}" fill="#555">{NOTE}</text>
</svg>
"##
    )
}

/// Draws a group from `y` down, and moves `y` below it.
fn panel(results: &Results, group: &Group, x: usize, y: &mut usize) -> String {
    let mut text = String::new();
    for (case, _) in group.cases {
        let found = IMPLEMENTATIONS.iter().filter_map(|(id, name)| Some((results.find(group, case, id)?, name)));
        let bars: Vec<_> = found.collect();
        let Some((first, _)) = bars.first() else { continue };
        if text.is_empty() {
            let sense = if first.is_time() { " (less is better)" } else { "" };
            *y += ROW;
            let title = format!("{}, in {}{sense}", group.title, first.unit());
            text += &format!("<text x=\"{x}\" y=\"{y}\" font-weight=\"bold\">{title}</text>\n");
            *y += GAP;
        }
        text += &format!("<text x=\"{x}\" y=\"{}\">{case}</text>\n", *y + ROW - 4);
        let most = bars.iter().map(|(figure, _)| figure.value).fold(0.0, f64::max);
        for (figure, name) in &bars {
            let (left, width) = (x + CASE_WIDTH, (LONGEST_BAR * figure.value / most).max(1.0));
            let fill = if figure.implementation.starts_with("peal") { "#1f6feb" } else { "#a8b0b9" };
            let (height, end, baseline) = (ROW - 2, left as f64 + width + 5.0, *y + ROW - 4);
            text += &format!(
                "<rect class=\"bar\" x=\"{left}\" y=\"{y}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{fill}\"/>\n\
                 <text x=\"{end:.1}\" y=\"{baseline}\">{} <tspan fill=\"#555\">{name}</tspan></text>\n",
                rounded(figure.value)
            );
            *y += ROW;
        }
        *y += GAP;
    }
    *y += ROW;
    text
}
