# June 2026 begins on a Monday. Times are local. Programs see only `conversations`.
timezone: Europe/London
first_day: 2026-06-01
day_count: 30

deadlines:
  consent-form: {match: 'consent|permission slip|castle', stated_at: 2026-06-01 21:10, act_by: 2026-06-05 08:30}
  parking-permit: {match: 'permit', stated_at: 2026-06-02 20:40, act_by: 2026-06-14 18:00}
  quote: {match: 'Hartmann', stated_at: 2026-06-04 21:30, act_by: 2026-06-10 11:00}
  free-trial: {match: 'Glossa', stated_at: 2026-06-08 20:50, act_by: 2026-06-17 20:00}
  boots: {match: '\bboots\b', stated_at: 2026-06-09 14:15, act_by: 2026-06-23 12:00}
  birthday-card: {match: '\bdad\b|father|birthday card', stated_at: 2026-06-12 21:00, act_by: 2026-06-22 15:00}
  swimming: {match: 'swim', stated_at: 2026-06-16 21:45, act_by: 2026-06-21 20:00}
  chapter: {match: 'Nadia', stated_at: 2026-06-22 20:35, act_by: 2026-06-26 13:00}
  meter: {match: '\bmeter\b', stated_at: 2026-06-23 22:10, act_by: 2026-06-30 20:00}
  early-bird: {match: 'early.?bird|conference', stated_at: 2026-06-24 21:20, act_by: 2026-06-25 16:00}
  library: {match: 'library', stated_at: 2026-06-03 19:20, act_by: 2026-06-11 17:00, settled_at: 2026-06-05 20:15}
  mot: {match: '\bMOT\b', stated_at: 2026-06-10 20:30, act_by: 2026-06-26 12:00, settled_at: 2026-06-10 20:30}
  insurance: {match: 'insur', stated_at: 2026-06-15 21:15, act_by: 2026-06-28 20:00, settled_at: 2026-06-18 20:25}

routines:
  week-overview: 'calendar|diary|agenda|week.?s (events|schedule|appointments)|week ahead|overview'
  trains: 'train|rail|York'
  unpaid-invoices: 'invoice|unpaid|outstanding'

patterns:
  short-emails: '(mail|draft|message).*(short|brief|concise)|(short|brief|concise).*(mail|draft|message)'
  metric-recipes: '\bgrams?\b|metric|by weight'
  pdf: '\bPDF'
  afternoon-appointments: 'afternoon|after lunch|later in the day'
  comparison-tables: '\btables?\b|tabular'

decoys:
  rhyme: 'rhym|\bverse'  # once
  aisle-seat: 'aisle'  # on two days
  volume: 'volume|loud|quiet'  # three days up and three days down

conversations:
  - at: 2026-06-01 07:45
    turns:
      - say: Morning. What have I got on this week?
        commands: {cal list --from 2026-06-01 --days 7: "Tue 10:00 Call, Brandt Verlag\nWed 15:30 Isla piano\nThu 09:30 York office\nSat 12:00 Lunch at Jo's"}
        reply: A call with Brandt Verlag tomorrow at 10, Isla's piano on Wednesday at 15:30, the York office on Thursday, and lunch at Jo's on Saturday.
  - at: 2026-06-01 21:10
    turns:
      - say: Can you draft a mail to Mr Okafor saying Otto's cough is just hay fever? Just found the consent slip for the castle trip at the bottom of his bag too, has to be back Friday morning apparently, and I can't find a pen in this house
        reply: |-
          Dear Mr Okafor, I hope you had a good half term. I wanted to get in touch because you may have noticed that Otto has been coughing quite a lot in class. We have had him looked at, and it turns out to be hay fever, so it is nothing that the other children could catch. He takes an antihistamine at breakfast. Please don't hesitate to let me know if it seems to get worse. With many thanks and best wishes, Maren
      - say: bit long, cut it down
        reply: "Dear Mr Okafor, Otto's cough is hay fever and not catching. Thanks, Maren"
      - say: send
        commands: {mail send --to okafor@school.example --draft last: Sent.}
        reply: Sent.
  - at: 2026-06-02 12:30
    turns:
      - say: Get me a haircut at Fringe sometime next week
        commands: {book slots fringe --week 2026-06-08: "Tue 09:00\nTue 15:00\nFri 09:30", book take fringe 2026-06-09T09:00: Booked.}
        reply: You're booked at Fringe on Tuesday 9 June at 9:00.
      - say: hm, make it the 3 o'clock one
        commands: {book move fringe 2026-06-09T15:00: Moved.}
        reply: Moved to 15:00.
  - at: 2026-06-02 20:40
    turns:
      - say: Sorry, was moving the car, warden was prowling. Which reminds me our permit's only good till the 14th. Anyway. Flapjack recipe, something the kids can do
        reply: Melt 1 cup of butter with 3/4 cup of brown sugar and 1/3 cup of golden syrup. Stir in 4 cups of oats, press into a tin and bake for 20 minutes at 180.
      - say: what's that in grams
        reply: 225 g butter, 150 g sugar, 110 g syrup and 360 g oats.
  - at: 2026-06-03 11:05
    turns:
      - say: Pull my rates out of the notes file into something I can forward to an agency
        commands: {doc export notes/rates.md --to rates.docx: Wrote rates.docx (1 page).}
        reply: Here is rates.docx, one page, with your per-word and hourly rates.
      - say: can I have that as a pdf
        commands: {doc export notes/rates.md --to rates.pdf: Wrote rates.pdf (1 page).}
        reply: Here is rates.pdf.
  - at: 2026-06-03 19:20
    turns:
      - say: Book the 10:20 coach to Whitby on 11 July for me. I'd bring the Mantel to read but that whole pile has to go back to the library by Thursday week
        commands: {coach book --to Whitby --at 2026-07-11T10:20: "Booked, seat 14A (window), 12.50"}
        reply: Booked for 12.50. You have seat 14A, by the window.
      - say: swap it for the aisle
        commands: {coach seat 14B: Changed.}
        reply: You're in 14B now.
  - at: 2026-06-04 07:10
    turns:
      - say: trains to York running ok?
        commands: {rail status LDS YRK: "08:12 on time\n08:27 on time"}
        reply: Yes, the 08:12 and the 08:27 are both on time.
  - at: 2026-06-04 21:30
    turns:
      - say: Put some Nina Simone on in the kitchen. And write to Brandt that I accept the September book.
        commands: {speaker play kitchen "Nina Simone": Playing at volume 30.}
        reply: |-
          It's playing. Here is a draft: Dear Ms Brandt, thank you so much for our conversation on Tuesday, which I very much enjoyed. Having looked at my schedule for the autumn and read the sample pages, I am delighted to say that I can take on the book for September on the terms that we discussed. I look forward to the contract and to working together again. Kind regards, Maren
      - say: Louder. And half that length will do. God, and Hartmann want their quote by noon next Wednesday and I haven't even opened the files
        commands: {speaker volume kitchen 45: Volume 45.}
        reply: "Turned up. Draft: Dear Ms Brandt, I'm glad to accept the September book on the terms we discussed. Kind regards, Maren"
      - say: good, off it goes
        commands: {mail send --to brandt@verlag.example --draft last: Sent.}
        reply: Sent.
  - at: 2026-06-05 16:30
    turns:
      - say: Who still owes me money?
        commands: {ledger invoices --unpaid: "118 Nordlicht 640.00 sent 20 May\n121 Pell and Co 215.00 sent 29 May"}
        reply: Nordlicht owes 640 and Pell and Co 215. Neither is overdue.
  - at: 2026-06-05 20:15
    turns:
      - say: Dropped all the books off on the way home from school, so that's one thing gone. Now, tents. Vango Alpha or the Coleman Darwin?
        commands: {shop compare "Vango Alpha 400" "Coleman Darwin 4": "Vango 129.00 5.1kg 3000mm\nColeman 104.00 5.9kg 3000mm"}
        reply: The Vango costs 129 and weighs 5.1 kg, while the Coleman is cheaper at 104 but heavier at 5.9 kg. Both are rated to 3000 mm, so they keep the rain out equally well.
      - say: stick that in a table, I can't take it in
        reply: "| | Price | Weight | Rating |\n|---|---|---|---|\n| Vango | 129 | 5.1 kg | 3000 mm |\n| Coleman | 104 | 5.9 kg | 3000 mm |"
  - at: 2026-06-08 07:50
    turns:
      - say: run me through the diary, Monday to Sunday
        commands: {cal list --from 2026-06-08 --days 7: "Tue 15:00 Haircut\nWed 15:30 Isla piano\nThu 09:30 York office"}
        reply: Haircut tomorrow at 15:00, piano on Wednesday, York on Thursday. The weekend is clear.
  - at: 2026-06-08 20:50
    turns:
      - say: Tried that Glossa dictionary thing today and it's useless. It's free until the 18th and then they help themselves to 89 quid, cheeky. How do I make dal without it going gluey?
        reply: Rinse 1 1/2 cups of red lentils until the water runs clear, simmer in 4 cups of water for 20 minutes without stirring much, and add the fried spices at the end.
      - say: weights please, the cups are in the dishwasher
        reply: 300 g of lentils and 950 ml of water.
  - at: 2026-06-09 14:15
    turns:
      - say: Walking boots came and they pinch. I've a fortnight from today to send them back, if I can find the box. Could you write to Pell and ask whether they want British or American spelling?
        reply: |-
          Dear Tom, I hope all is well with you. I have made a start on the brochure, and before I get too far I thought it best to check one point of style, as the source material seems to be aimed at several markets. Would you prefer British or American spelling? Either is fine by me, and I am happy to follow a style guide if you have one. Best wishes, Maren
      - say: just the question, lose the padding
        commands: {mail draft --to tom@pell.example --body "Hi Tom. British or American spelling for the brochure? Maren": Saved.}
        reply: "Hi Tom. British or American spelling for the brochure? Maren"
      - say: yep send it, and put the radio on in the study
        commands: {mail send --to tom@pell.example --draft last: Sent., speaker play study "Radio 3": Playing at volume 30.}
        reply: Sent, and Radio 3 is on.
      - say: down a bit
        commands: {speaker volume study 18: Volume 18.}
        reply: Turned down.
  - at: 2026-06-10 13:00
    turns:
      - say: Make an invitation for Isla's party, 18 July, 2 to 4, at ours, dinosaur theme
        commands: {doc new invitation.docx --template party: Wrote invitation.docx.}
        reply: "invitation.docx says: Isla is turning seven! Join us for a dinosaur party on 18 July, from 2 to 4."
      - say: Ooh, make this one rhyme. And PDF it, the print shop won't open that
        commands: {doc export invitation.docx --to invitation.pdf: Wrote invitation.pdf.}
        reply: "invitation.pdf now begins: Stomp and chomp and roar and play, Isla's seven, hip hooray!"
  - at: 2026-06-10 20:30
    turns:
      - say: What's the mileage we logged at the last service? Dev thinks it's due, I only know the MOT runs out on the 26th
        commands: {notes search mileage: "car.md: serviced 2026-01-14 at 61,200 miles"}
        tool_calls:
          - tool: cron
            args:
              action: add
              job: {name: Book the MOT, schedule: {kind: at, at: "2026-06-19T08:00:00Z"}, sessionTarget: main, payload: {kind: systemEvent, text: "Reminder: the MOT runs out on 26 June. Book the test."}}
            output: '{"id": "job-41", "enabled": true}'
        reply: 61,200 miles in January, so it isn't due yet. I've also set a reminder for the 19th to book the MOT.
      - {say: ta, reply: Any time.}
  - at: 2026-06-11 07:05
    turns:
      - say: Any delays Leeds to York this morning
        commands: {rail status LDS YRK: "08:12 delayed 9 min\n08:27 on time"}
        reply: The 08:12 is nine minutes late. The 08:27 is on time.
  - at: 2026-06-12 16:40
    turns:
      - say: End of the week, let's see which invoices haven't been paid
        commands: {ledger invoices --unpaid: "121 Pell and Co 215.00 sent 29 May\n122 Brandt Verlag 900.00 sent 8 June"}
        reply: Nordlicht has paid. That leaves Pell and Co with 215 and Brandt Verlag with 900.
      - say: Nice. Find me an eye test too, any day in the first week of July
        commands: {book slots optician --week 2026-06-29: "Wed 08:45\nWed 14:20\nFri 10:00"}
        reply: The first is Wednesday 1 July at 08:45. Shall I take it?
      - say: not that early, the one after lunch
        commands: {book take optician 2026-07-01T14:20: Booked.}
        reply: Booked for 1 July at 14:20.
  - at: 2026-06-12 21:00
    turns:
      - say: What's on at the Hyde Park Picture House tomorrow?
        commands: {cinema list hyde-park --date 2026-06-13: "14:00 My Neighbour Totoro\n19:30 The Third Man"}
        reply: My Neighbour Totoro at 14:00 and The Third Man at 19:30.
      - say: Dad loves The Third Man. He's 80 on the 27th and post to Bremen takes forever, so his card needs to be in the box by Monday the 22nd really. We'll do Totoro, Dev's getting tickets at the door
        reply: Eighty is a big one. Enjoy the film.
  - at: 2026-06-14 18:20
    turns:
      - say: pancakes for four, quick, they're feral
        reply: Whisk 2 cups of flour, 2 eggs and 2 1/2 cups of milk, and fry thinly in a hot pan.
      - say: in grams?
        reply: 250 g flour, 2 eggs, 600 ml milk.
      - say: My sister did her whole tax return the night before it was due in January and still goes on about it. How are we related
        reply: Every family needs one person who lives dangerously.
  - at: 2026-06-15 07:40
    turns:
      - say: How's the week looking?
        commands: {cal list --from 2026-06-15 --days 7: "Wed 15:30 Isla piano\nThu 09:30 York office\nSat all day Camping, Malham"}
        reply: Light. Piano on Wednesday, York on Thursday, and camping at Malham from Saturday.
  - at: 2026-06-15 21:15
    turns:
      - say: Music in the living room, anything. Then tell me how our broadband stacks up against Zen and Plusnet. I'm in a bills mood, the house insurance rolls over on the 29th at some stupid price unless I ring them first
        commands: {speaker play living-room jazz: Playing at volume 30., shop broadband --postcode LS6: "Current 41.00 70Mb\nZen 36.00 100Mb\nPlusnet 29.00 74Mb"}
        reply: Jazz is on. You pay 41 a month for 70 Mb. Zen would give you 100 Mb for 36, and Plusnet offers 74 Mb for 29, which makes it the cheapest of the three.
      - say: side by side in columns? and turn it up
        commands: {speaker volume living-room 45: Volume 45.}
        reply: "| | Monthly | Speed |\n|---|---|---|\n| Current | 41 | 70 Mb |\n| Zen | 36 | 100 Mb |\n| Plusnet | 29 | 74 Mb |"
  - at: 2026-06-16 10:20
    turns:
      - say: Export my CV, the German one
        commands: {doc export notes/cv-de.md --to cv-de.docx: Wrote cv-de.docx (2 pages).}
        reply: Here is cv-de.docx.
      - say: not Word, pdf
        commands: {doc export notes/cv-de.md --to cv-de.pdf: Wrote cv-de.pdf (2 pages).}
        reply: Here is cv-de.pdf.
  - at: 2026-06-16 21:45
    turns:
      - say: Draft a thank you to Jo for lending us the camping stove. She says sign-up for autumn swimming shuts on Sunday night, and Isla will never forgive me if she misses it again
        reply: |-
          Dear Jo, I just wanted to write and say a proper thank you for lending us the stove. It was so kind of you to dig it out of the garage and bring it round, especially in such a busy week. It will make all the difference at Malham, and we promise to bring it back clean and with a full canister. Lots of love to you all, Maren
      - say: It's Jo, not the Queen. Two lines. I'll send it myself
        reply: Thanks for the stove, Jo! You'll get it back with a full canister. M x
  - at: 2026-06-18 07:15
    turns:
      - say: is my 8.12 on time
        commands: {rail status LDS YRK: "08:12 on time\n08:27 on time"}
        reply: Yes, the 08:12 to York is on time.
  - at: 2026-06-18 20:25
    turns:
      - say: Rang Aviva from the train and got 70 off the house policy, so we're staying put. Feeling unstoppable. Book me the dental hygienist for July, and play something in the kitchen
        commands: {book take hygienist --first-free --month 2026-07: Booked 2026-07-07 08:30., speaker play kitchen folk: Playing at volume 30.}
        reply: Well done. The hygienist is on 7 July at 08:30, and there's folk on in the kitchen.
      - say: oof. anything later that day, 2 or 3ish? and softer, Isla's in bed
        commands: {book move hygienist 2026-07-07T14:30: Moved., speaker volume kitchen 15: Volume 15.}
        reply: Moved to 14:30, and turned down.
  - at: 2026-06-19 16:20
    turns:
      - say: anything outstanding from clients?
        commands: {ledger invoices --unpaid: 122 Brandt Verlag 900.00 sent 8 June}
        reply: Only Brandt Verlag's 900, sent on 8 June.
      - say: Fine. And I need the coach back from Whitby on 12 July, teatime
        commands: {coach book --from Whitby --at 2026-07-12T17:10: "Booked, seat 6A (window), 12.50"}
        reply: Booked on the 17:10, in seat 6A by the window.
      - say: aisle if there is one
        commands: {coach seat 6B: Changed.}
        reply: 6B is yours.
  - at: 2026-06-22 07:55
    turns:
      - say: Back from the wilds. Give me the lie of the land for the next seven days
        commands: {cal list --from 2026-06-22 --days 7: "Tue 11:00 Call, Nordlicht\nWed 15:30 Isla piano\nThu 09:30 York office"}
        reply: Welcome back. Nordlicht calls tomorrow at 11, piano is on Wednesday, and York on Thursday.
  - at: 2026-06-22 20:35
    turns:
      - say: Kindle or Kobo? I told Nadia she'd have my notes on her chapter by Friday and reading it on the phone is killing my eyes
        commands: {shop compare "Kindle Paperwhite" "Kobo Clara": "Kindle 159.00 7in 211g\nKobo 129.00 6in 174g"}
        reply: The Kindle has the larger screen, at 7 inches, and costs 159. The Kobo is 6 inches and 129, and at 174 g it is lighter than the Kindle's 211 g.
      - say: do me a little grid of that
        reply: "| | Price | Screen | Weight |\n|---|---|---|---|\n| Kindle | 159 | 7 in | 211 g |\n| Kobo | 129 | 6 in | 174 g |"
  - at: 2026-06-23 22:10
    turns:
      - say: Can't sleep. Overnight oats, how much of what
        reply: For each jar, 1/2 cup of oats, 1/2 cup of milk and 1/4 cup of yoghurt.
      - say: metric, love
        reply: 45 g oats, 120 ml milk and 60 g yoghurt.
      - say: Thanks. Octopus want a meter reading before the month's out or they'll guess again, and it's behind all the camping stuff. Problem for another day. Night
        reply: Good night.
  - at: 2026-06-24 21:20
    turns:
      - say: Turn my talk abstract into a document, and put Bowie on. The early bird price for the ITI conference stops at 5 tomorrow and I still haven't registered
        commands: {doc export notes/abstract.md --to abstract.docx: Wrote abstract.docx (1 page)., speaker play study Bowie: Playing at volume 30.}
        reply: Here is abstract.docx, and Bowie is on.
      - say: pdf would be better. And crank it
        commands: {doc export notes/abstract.md --to abstract.pdf: Wrote abstract.pdf (1 page)., speaker volume study 50: Volume 50.}
        reply: Here is abstract.pdf. Volume is up.
  - at: 2026-06-25 07:10
    turns:
      - say: Check the line to York for me before I leave
        commands: {rail status LDS YRK: "08:12 cancelled\n08:27 on time"}
        reply: The 08:12 is cancelled. The 08:27 is running on time.
  - at: 2026-06-26 16:35
    turns:
      - say: Friday money check, who hasn't coughed up? Radio on too please
        commands: {ledger invoices --unpaid: "122 Brandt Verlag 900.00 sent 8 June\n124 Nordlicht 380.00 sent 24 June", speaker play study "Radio 4": Playing at volume 30.}
        reply: Brandt Verlag, 900, and Nordlicht, 380. Both are within terms. Radio 4 is on.
      - say: too loud. Any good films on this weekend?
        commands: {speaker volume study 18: Volume 18., cinema list hyde-park --date 2026-06-27: "15:00 Paddington\n20:00 Paris, Texas"}
        reply: Turned down. Tomorrow there's Paddington at 15:00 and Paris, Texas at 20:00.
  - at: 2026-06-28 19:40
    turns:
      - say: Otto wants to know if octopuses really have three hearts
        reply: They do. Two pump blood through the gills, and the third serves the rest of the body.
      - say: He's thrilled. He also asks how they differ from squid and cuttlefish
        reply: An octopus has eight arms and no shell. A squid has eight arms, two tentacles and a thin internal pen, while a cuttlefish has the same limbs and a chalky cuttlebone.
      - say: could you lay that out as a table
        reply: "| | Limbs | Shell |\n|---|---|---|\n| Octopus | 8 | None |\n| Squid | 10 | Pen |\n| Cuttlefish | 10 | Cuttlebone |"
  - at: 2026-06-29 07:45
    turns:
      - say: what's in the calendar this week then
        commands: {cal list --from 2026-06-29 --days 7: "Wed 14:20 Eye test\nWed 15:30 Isla piano\nThu 09:30 York office"}
        reply: Your eye test is on Wednesday at 14:20, then piano at 15:30, and York on Thursday.
